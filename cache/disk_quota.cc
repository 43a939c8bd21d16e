#include "cache/disk_quota.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "cache/disk_layout.h"

namespace kcd {

namespace fs = std::filesystem;

DiskQuota::DiskQuota(uint64_t capacity_bytes, std::vector<fs::path> stores,
                     std::vector<fs::path> counted)
    : capacity_bytes_(capacity_bytes),
      stores_(std::move(stores)),
      counted_(std::move(counted)),
      sweeper_([this](const std::stop_token& stop) { SweepWhenDue(stop); }) {}

uint64_t DiskQuota::bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

uint64_t DiskQuota::entries(const fs::path& store) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(store);
  return found == entries_.end() ? 0 : found->second;
}

void DiskQuota::Add(const fs::path& store, uint64_t bytes, uint64_t replaced_bytes) {
  const std::scoped_lock lock(mutex_);
  entries_[store] += replaced_bytes == 0 ? 1 : 0;
  bytes_ += bytes - std::min(bytes_, replaced_bytes);
  written_since_sweep_ += bytes;
  // Only a scan sees what other processes have added.
  if (bytes_ > capacity_bytes_ || written_since_sweep_ > capacity_bytes_ / 10) {
    sweep_due_ = true;
    sweep_wanted_.notify_one();
  }
}

void DiskQuota::Sweep(const std::stop_token& stop) {
  const std::scoped_lock one_at_a_time(sweep_mutex_);
  std::unique_lock lock(mutex_);
  sweep_due_ = false;
  written_since_sweep_ = 0;
  lock.unlock();

  uint64_t bytes = 0;
  Counts entries;
  std::vector<std::pair<DiskFile, const fs::path*>> files;
  for (const fs::path& folder : counted_) bytes += BytesUnder(folder);
  for (const fs::path& store : stores_) {
    DiskListing listing = ListAndTidy(store, stop);
    bytes += listing.folder_bytes;
    entries[store] = listing.entries.size();
    for (DiskFile& file : listing.entries) {
      bytes += file.bytes;
      files.emplace_back(std::move(file), &store);
    }
  }

  if (bytes > capacity_bytes_) {
    std::ranges::sort(files, {}, [](const auto& each) { return each.first.last_use; });
    for (const auto& [file, store] : files) {
      if (bytes <= capacity_bytes_ - capacity_bytes_ / 10 || stop.stop_requested()) break;
      if (unlink(file.path.c_str()) != 0 && errno != ENOENT) continue;
      --entries[*store];
      bytes -= file.bytes;
      const std::optional<DiskFile> shard = StatFile(file.path.parent_path());
      if (shard && rmdir(shard->path.c_str()) == 0) bytes -= std::min(bytes, shard->bytes);
    }
  }

  lock.lock();
  entries_ = std::move(entries);
  // The scan may have missed what was written meanwhile. To count that twice costs at most a scan.
  bytes_ = bytes + written_since_sweep_;
  if (written_since_sweep_ > 0 && bytes_ > capacity_bytes_) sweep_due_ = true;
}

void DiskQuota::SweepWhenDue(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    std::unique_lock lock(mutex_);
    if (!sweep_wanted_.wait(lock, stop, [this] { return sweep_due_; })) return;
    lock.unlock();
    Sweep(stop);
  }
}

}  // namespace kcd
