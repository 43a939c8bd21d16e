// A daemon's unix socket, and the files beside it.

#pragma once

#include <sys/un.h>

#include <filesystem>

#include "base/file.h"
#include "base/status.h"

namespace kcd {

// The most bytes that a unix socket's path can hold.
inline constexpr size_t kMaxSocketPath = sizeof(sockaddr_un::sun_path) - 1;

// INVALID_ARGUMENT if the path is too long.
absl::StatusOr<sockaddr_un> UnixAddress(const std::filesystem::path& path);

struct UnixConnection {
  // It does not block. There is none if the listener's queue of connections is full.
  UniqueFd fd;
  // The process that began to listen, or 0 if that is not known.
  int pid = 0;
};

// It never waits, and succeeds if anything listens there, even a process that is frozen. Otherwise
// it is UNAVAILABLE, with the system's reason.
absl::StatusOr<UnixConnection> ConnectUnix(const std::filesystem::path& path);

// The daemon that has the socket holds an flock on this file.
inline std::filesystem::path LockPathOf(const std::filesystem::path& socket) {
  return socket.native() + ".lock";
}

// Where a daemon that a client started writes its log.
inline std::filesystem::path LogPathOf(const std::filesystem::path& socket) {
  return socket.native() + ".log";
}

}  // namespace kcd
