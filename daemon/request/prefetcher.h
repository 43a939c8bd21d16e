#pragma once

#include <condition_variable>
#include <filesystem>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "daemon/request/builder.h"
#include "daemon/settings/settings.h"
#include "daemon/store/popular.h"

namespace kcd {

// Compiles requests before anyone asks, on a thread of its own: those of --prefetch, then the most
// used ones if kcd or its compiler has changed. Only a few are in the queue at a time, so a long
// list costs no memory and takes no room there.
class Prefetcher {
 public:
  Prefetcher(const Settings& settings, Builder& builder, PopularRequests& popular);

  // Starts no more. The destructor waits for those under way, so their calls must have been ended.
  void Stop() { thread_.request_stop(); }

  // From any thread.
  v1::PrefetchStatus Status() const;

 private:
  void Run(const std::stop_token& stop);
  std::vector<std::filesystem::path> ListFiles(const std::stop_token& stop);
  void PrefetchFile(const std::filesystem::path& file, const std::stop_token& stop);
  // Waits until fewer than `window` are under way.
  void Submit(std::string name, const std::string& request, bool from_owner, size_t window,
              const std::stop_token& stop);
  void Expect(size_t more);
  void Record(const absl::Status& status);

  const Settings& settings_;
  Builder& builder_;
  PopularRequests& popular_;
  // Found when a request first needs them.
  std::optional<std::vector<Target>> targets_;

  mutable std::mutex mutex_;
  std::condition_variable_any call_ended_;
  size_t under_way_ = 0;
  v1::PrefetchStatus status_;
  std::jthread thread_;
};

}  // namespace kcd
