#pragma once

#include <condition_variable>
#include <filesystem>
#include <map>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

namespace kcd {

// Holds the folders of several DiskStores to one capacity, as `du` counts. Their entries compete
// by last use alone.
//
// A thread of its own counts and evicts, so neither the constructor nor a writer waits for a scan,
// and the capacity can be passed for a moment. Any thread may call it.
class DiskQuota {
 public:
  // What lies under `counted` takes up the capacity too, but is never evicted.
  DiskQuota(uint64_t capacity_bytes, std::vector<std::filesystem::path> stores,
            std::vector<std::filesystem::path> counted = {});

  uint64_t capacity_bytes() const { return capacity_bytes_; }
  uint64_t bytes() const;
  uint64_t entries(const std::filesystem::path& store) const;

  // For an entry that was written, in the place of one of `replaced_bytes` if that is not 0.
  void Add(const std::filesystem::path& store, uint64_t bytes, uint64_t replaced_bytes);

  // Counts the files, and if they pass the capacity removes the least recently used until a tenth
  // of it is free. The quota calls this itself when it is due.
  void Sweep(const std::stop_token& stop = {});

 private:
  using Counts = std::map<std::filesystem::path, uint64_t>;

  void SweepWhenDue(const std::stop_token& stop);

  const uint64_t capacity_bytes_;
  const std::vector<std::filesystem::path> stores_;
  const std::vector<std::filesystem::path> counted_;

  std::mutex sweep_mutex_;
  mutable std::mutex mutex_;
  std::condition_variable_any sweep_wanted_;
  bool sweep_due_ = true;
  uint64_t written_since_sweep_ = 0;
  uint64_t bytes_ = 0;
  Counts entries_;
  std::jthread sweeper_;
};

}  // namespace kcd
