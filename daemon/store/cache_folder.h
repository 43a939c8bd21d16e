#pragma once

#include <filesystem>

#include "cache/disk_store.h"

namespace kcd {

// All that the daemon keeps on disk. CacheStatus in kcd/v1/service.proto lists the folders.
//
// A folder that is another user's is not used: its store then holds nothing, and says why.
struct CacheFolder {
  // `root` is empty where there is nowhere to keep a cache.
  CacheFolder(const std::filesystem::path& root, uint64_t capacity_bytes);

 private:
  using Folder = absl::StatusOr<std::filesystem::path>;
  CacheFolder(uint64_t capacity_bytes, const Folder& modules_folder, const Folder& notes_folder,
              const Folder& state_folder, Folder tuning_folder);

  DiskThreads threads_;
  DiskQuota state_quota_;

 public:
  const Folder tuning;
  // Over all of the folders. It evicts modules and notes.
  DiskQuota quota;
  DiskStore modules;
  // The Catalog's.
  DiskStore notes;
  // What the daemon keeps for itself, which modules cannot crowd out.
  DiskStore state;
};

}  // namespace kcd
