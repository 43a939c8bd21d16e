#pragma once

#include <chrono>
#include <filesystem>

#include "base/file.h"
#include "base/status.h"

namespace kcd {

// The right to replace and remove a unix socket's file: a lock beside it, which dies with its
// holder. Destruction frees the path for the next daemon.
class SocketClaim {
 public:
  // ALREADY_EXISTS if something listens there, or another still has the claim after `patience`.
  static absl::StatusOr<SocketClaim> Take(const std::filesystem::path& path,
                                          std::chrono::milliseconds patience);

  SocketClaim(SocketClaim&&) = default;
  ~SocketClaim();

  // False once the socket's file or the lock's has been removed.
  bool IsIntact() const;

 private:
  SocketClaim(std::filesystem::path path, UniqueFd lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}

  std::filesystem::path path_;
  UniqueFd lock_;
};

absl::Status AddressInUse();

}  // namespace kcd
