// The daemon's threads, on Boost.Asio.

#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "base/file.h"

namespace kcd {

using Task = std::function<void()>;

// Runs tasks one at a time on the main thread, which owns the listeners, the scheduler and the
// workers. They must not block.
class EventLoop {
 public:
  EventLoop();
  ~EventLoop();

  // From any thread.
  void Post(Task task);

  // Runs tasks until `done` holds, which is asked after each.
  void RunUntil(const std::function<bool()>& done);

 private:
  friend class Timer;
  friend class WatchedFd;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// For the loop's thread. Its task never runs after Cancel, another Start or its destruction.
class Timer {
 public:
  explicit Timer(EventLoop& loop);

  void Start(std::chrono::nanoseconds delay, Task task);
  // For a time limit, which must not run out while this process is suspended.
  void StartLimit(std::chrono::nanoseconds limit, Task task);
  void Cancel();
  bool pending() const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

// Owns a descriptor and makes it non-blocking. For the loop's thread. Each task runs once, and
// never after the destruction.
class WatchedFd {
 public:
  WatchedFd(EventLoop& loop, UniqueFd fd);

  int get() const;
  void WhenReadable(Task task);
  void WhenWritable(Task task);

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

// For work that computes or blocks.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // From any thread.
  void Post(Task task);

  // Finishes what was posted. Later tasks never run.
  void Join();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kcd
