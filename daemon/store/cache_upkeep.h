// The cache calls of DaemonService. Each blocks for a scan of the disk, and those that change the
// cache leave off once `abandoned` holds.

#pragma once

#include <functional>

#include "cache/memory_store.h"
#include "daemon/store/cache_folder.h"
#include "kcd/v1/service.pb.h"

namespace kcd {

class CacheUpkeep {
 public:
  using Abandoned = std::function<bool()>;

  CacheUpkeep(MemoryStore& memory, CacheFolder& disk) : memory_(memory), disk_(disk) {}

  v1::ListCacheResponse List(const v1::ListCacheRequest& request) const;
  v1::VerifyCacheResponse Verify(const Abandoned& abandoned);
  absl::StatusOr<v1::PruneCacheResponse> Prune(const v1::PruneCacheRequest& request,
                                               const Abandoned& abandoned);

 private:
  MemoryStore& memory_;
  CacheFolder& disk_;
};

}  // namespace kcd
