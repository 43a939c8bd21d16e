#pragma once

#include <cstddef>
#include <functional>
#include <mutex>
#include <string>
#include <unordered_map>

#include "daemon/runtime/event_loop.h"

namespace kcd {

// Keeps slow planning from holding up quick planning. Large requests have threads of their own, and
// so does a client that keeps several of the ordinary threads busy. Any thread may call it.
class PlanningThreads {
 public:
  // Gets the pool that it runs on, which is the place for the rest of that request's work.
  using Work = std::function<void(ThreadPool&)>;

  // Up to this size, planning usually takes a few milliseconds.
  static constexpr size_t kLargeRequestBytes = size_t{16} << 10;

  PlanningThreads(ThreadPool& ordinary, ThreadPool& for_large)
      : ordinary_(ordinary), for_large_(for_large) {}

  void PostLarge(Work work);
  void PostSmall(std::string client, Work work);

 private:
  // Adds `change` to the number of ordinary threads that work for the client, and gives that.
  int Count(const std::string& client, int change);

  ThreadPool& ordinary_;
  ThreadPool& for_large_;
  std::mutex mutex_;
  std::unordered_map<std::string, int> busy_;
};

}  // namespace kcd
