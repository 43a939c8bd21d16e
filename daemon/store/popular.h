#pragma once

#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cache/store.h"

namespace kcd {

// Counts requests from one run of the daemon to the next, so that the most used can be compiled
// again after an upgrade. Any number of threads may share it.
class PopularRequests {
 public:
  static constexpr size_t kKept = 256;
  static constexpr size_t kMaxRequestBytes = size_t{16} << 10;

  // Reads what the last run left in `store`. `build` names this kcd and its compiler.
  PopularRequests(Store& store, std::string build);

  void NoteUse(const Digest& key, std::string_view request);

  // The requests that were used more than once and that another build compiled, the most used
  // first. They are offered to each run until one calls MarkRebuilt.
  std::vector<std::string> Stale() const;
  void MarkRebuilt();

  // Writes to the store, if anything has changed.
  void Save();

 private:
  struct Usage {
    std::string request;
    uint64_t uses = 0;
  };
  using Table = std::unordered_map<Digest, Usage, DigestHash>;

  std::vector<Table::const_iterator> MostUsed(size_t count) const;

  Store& store_;
  const std::string build_;
  mutable std::mutex mutex_;
  std::string built_by_;
  Table table_;
  bool changed_ = false;
};

}  // namespace kcd
