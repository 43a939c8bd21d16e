// Keeps clients from starting several daemons at once.

#pragma once

#include <filesystem>

#include "base/awake_clock.h"
#include "base/file.h"
#include "base/status.h"

namespace kcd::client {

// The right to start the user's daemon, which one thread of one process has at a time. It is an
// flock, whose holder keeps touching the file. So a holder that was suspended can be told from one
// that waits for a slow start, and loses its lock.
class StartLock {
 public:
  explicit StartLock(std::filesystem::path file) : path_(std::move(file)) {}
  ~StartLock();

  // Whether this object holds the lock now. It never waits. Keep calling it, both to get the lock
  // and to keep it.
  absl::StatusOr<bool> Take();

 private:
  void Release();

  const std::filesystem::path path_;
  UniqueFd file_;
  AwakeClock clock_;
  // The holder's last touch, and when it was first seen.
  std::filesystem::file_time_type touch_;
  AwakeClock::Duration seen_{};
};

}  // namespace kcd::client
