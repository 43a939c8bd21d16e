// The user's own daemon, which any client starts when it needs one.
//
// It stays in the cgroup of the client that started it. If it is left with that client's hard
// limits, the next client that has higher ones replaces it.

#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/status.h"
#include "client/cpp/common/options.h"
#include "client/cpp/connection/channel.h"

namespace kcd::client {

struct OwnDaemon {
  // Finds the daemon's program, its NVRTC and the socket that is named for those. It starts
  // nothing.
  static absl::StatusOr<OwnDaemon> Find(const Options& options);

  std::string address() const { return "unix:" + socket.string(); }

  // Starts it unless it is running. Of the threads and processes that call this at once, one does
  // so. The daemon outlives them, and exits when it has been idle for a while.
  //
  // A new daemon takes the place of one that is frozen, and of one that a client with lower hard
  // limits started. Each of those finishes its calls, and then exits.
  absl::StatusOr<std::shared_ptr<Channel>> Connect(const Hooks& hooks) const;

  std::filesystem::path program;
  std::filesystem::path nvrtc;
  std::filesystem::path socket;
};

}  // namespace kcd::client
