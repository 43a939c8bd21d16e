// Descriptors and whole files. Errors name the path and the system's reason.

#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "base/status.h"

namespace kcd {

// Owns a file descriptor, or none.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.Release()) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    Reset(other.Release());
    return *this;
  }
  ~UniqueFd() { Reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int Release() { return std::exchange(fd_, -1); }
  void Reset(int fd = -1);

 private:
  int fd_ = -1;
};

// "what: No such file or directory", with the code that suits `error`, and any limit behind it.
absl::Status ErrnoStatus(int error, std::string_view what);

absl::Status WriteAll(int fd, std::string_view bytes);

// Reads a file or a pipe. One longer than `max_bytes` is OUT_OF_RANGE, and is not read to its end.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t max_bytes);

// For a file that chooses what code runs. Anything but a regular file is NOT_FOUND, and one that
// another user owns is PERMISSION_DENIED, so it does not matter who can rename the folders above.
absl::StatusOr<std::string> ReadOwnFile(const std::filesystem::path& path, size_t max_bytes);

// For a file that holds a secret. People paste the secret where its path belongs, so an error
// repeats `path` only if that names an existing folder.
absl::StatusOr<std::string> ReadSecretFile(const std::filesystem::path& path, size_t max_bytes);

// Readers see the old file or the whole new one, and a failure leaves the old one. A path that
// exists and is no regular file, such as /dev/stdout, is written to and not replaced. The file
// gets the rights that `mode`, the umask and the old file all allow.
absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view bytes,
                                 mode_t mode = 0666);

// Likewise, for a file that kcd keeps for itself: only this user can open it, and it takes the
// place of a link or of anything else that is at `path`.
absl::Status ReplacePrivateFile(const std::filesystem::path& path, std::string_view bytes);

// Whether it is of the kind that those two leave behind when their process dies.
bool IsTemporaryName(std::string_view name);

// Whether `path` still leads to the open file.
bool IsAt(int fd, const std::filesystem::path& path);

// Takes an exclusive flock. It is false if another still holds one after `limit`, as a suspended
// process does. A file system that has no locks grants them all.
bool LockWithin(int fd, std::chrono::milliseconds limit);

}  // namespace kcd
