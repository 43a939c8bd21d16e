#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <span>

#include "daemon/store/cache_folder.h"
#include "kcd/v1/bundle.pb.h"

namespace kcd {

// What lets a cache of modules be carried in a bundle: the requests that its modules answer, and
// the whole artifacts that were imported. Any thread may call it, and each call uses the disk.
//
// A note is an Artifact with only a request, and the keys of the modules that answer it. Notes and
// modules are evicted in one order, and a note is used after its modules, so it outlasts them.
// Imported artifacts are entries among the modules, each a bundle for one digest and target.
class Catalog {
 public:
  explicit Catalog(CacheFolder& disk) : disk_(disk) {}

  // Call it when a planned artifact's modules are asked for, and again when they have come. One
  // request is kept for each variant.
  void Note(const v1::Artifact& planned, std::span<const Digest> module_keys);

  // As BundleService's calls.
  absl::StatusOr<v1::ListCachedRequestsResponse> List(const std::function<bool()>& abandoned);
  absl::Status Import(const v1::ImportArtifactsRequest& request);

  // Another kcd's artifact may have a fault that this one has mended.
  enum class Wanted { kSameCode, kAnyCode };
  // An imported artifact that can stand in for one that is planned but not compiled.
  std::optional<v1::Artifact> FindImported(const v1::Artifact& planned, const v1::CallOptions& call,
                                           Wanted wanted);

 private:
  absl::Status Store(const Digest& key, const std::vector<v1::Artifact>& artifacts);

  CacheFolder& disk_;
  std::mutex import_mutex_;
};

}  // namespace kcd
