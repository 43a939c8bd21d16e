// A process started without forking, so that the caller's threads, locks and memory play no part.

#pragma once

#include <sys/types.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"

namespace kcd::client {

// Kills and reaps the process, but none of its own children, when it goes.
class Child {
 public:
  // The child has its own session, so that Ctrl-C misses it, and default signals. Its only
  // descriptors are `stdio`, where -1 stands for /dev/null.
  static absl::StatusOr<Child> Spawn(const std::vector<std::string>& command,
                                     std::array<int, 3> stdio);

  Child(Child&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}
  ~Child();

  // Kills it with all that it has started, but for what has left its process group.
  void KillGroup();

  bool HasExited();
  // As waitpid gives it, once HasExited. It is 0 if the host program took that first.
  int wait_status() const { return wait_status_; }

 private:
  explicit Child(pid_t pid) : pid_(pid) {}

  pid_t pid_;
  int wait_status_ = 0;
};

}  // namespace kcd::client
