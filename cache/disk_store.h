#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <mutex>
#include <vector>

#include "base/status.h"
#include "cache/disk_quota.h"
#include "cache/disk_threads.h"
#include "cache/store.h"

namespace kcd {

// One file for each entry (cache/entry.h), in a folder that only this user can open.
//
// There is no index and no lock, so a user's processes can share a folder, and may delete from it.
// A file's modification time is its last use. Nothing is synced: a file that a power cut tears
// fails its checksum and is a miss. So is a file that belongs to another user, and every entry
// while the file system hangs.
class DiskStore final : public Store {
 public:
  // Called when storing starts to fail, and with OK when it works again.
  using OnHealthChange = std::function<void(const absl::Status&)>;

  // `folder` is one of the quota's stores, or else the reason that every Put then fails with.
  DiskStore(absl::StatusOr<std::filesystem::path> folder, DiskQuota& quota, DiskThreads& threads,
            OnHealthChange on_health_change = nullptr);

  Blob Get(const Digest& key) override;
  void Put(const Digest& key, const Blob& value) override;
  // The bytes are all of the quota's.
  StoreStats Stats() const override;

  // Counts as a use of the entry, without reading it.
  void NoteUse(const Digest& key);

  // For upkeep. None of these is a use, and Stats sees a removal only after the quota's next sweep.
  struct Entry {
    Digest key;
    uint64_t bytes;
    std::chrono::system_clock::time_point last_use;
  };
  // The least recently used first.
  std::vector<Entry> List() const;
  // NOT_FOUND for a miss. Any other failure means that it is damaged or unreadable.
  absl::StatusOr<std::string> Peek(const Digest& key) const;
  // OK if the entry is gone, whoever removed it.
  absl::Status Remove(const Digest& key);

  // Empty if there is none.
  std::filesystem::path folder() const { return folder_.value_or(""); }

 private:
  absl::Status Write(const Digest& key, std::string_view value);
  void Report(const absl::Status& health);

  const absl::StatusOr<std::filesystem::path> folder_;
  DiskQuota& quota_;
  DiskThreads& threads_;
  const OnHealthChange on_health_change_;

  mutable std::mutex mutex_;
  uint64_t hits_ = 0;
  std::string problem_;
};

}  // namespace kcd
