#pragma once

#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>

#include "cache/disk_store.h"
#include "kcd/v1/bundle.pb.h"

namespace kcd {

// What lets a cache of modules be carried in a bundle: the requests that its modules answer, and
// the whole artifacts that were imported. Any thread may call it, and each call uses the disk.
//
// A note is an Artifact with only a request, and the keys of the cache's entries that answer it.
// Imported artifacts are entries of the cache itself, each a bundle for one digest and target, so
// they are evicted and pruned as modules are.
class Catalog {
 public:
  // Keeps its notes in `folder`, within an eighth of the cache's capacity.
  Catalog(std::filesystem::path folder, DiskStore& cache);

  // For an artifact whose modules are in the cache. One request is kept for each variant.
  void Note(const v1::Artifact& artifact);

  // As BundleService's calls.
  absl::StatusOr<v1::ListCachedRequestsResponse> List(const std::function<bool()>& abandoned);
  absl::Status Import(const v1::ImportArtifactsRequest& request);

  // An imported artifact that can stand in for one that is planned but not compiled.
  std::optional<v1::Artifact> FindImported(const v1::Artifact& planned,
                                           const v1::CallOptions& call);

 private:
  absl::Status Store(const Digest& key, const std::vector<v1::Artifact>& artifacts);

  DiskStore& cache_;
  DiskStore notes_;
  std::mutex import_mutex_;
};

}  // namespace kcd
