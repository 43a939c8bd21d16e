#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <system_error>
#include <thread>

#include "base/awake_clock.h"
#include "base/process_limits.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporaryPrefix = ".tmp-";

absl::StatusOr<std::string> ReadAll(int fd, const fs::path& path, off_t size, size_t max_bytes) {
  const auto too_long = [&] {
    return absl::OutOfRangeError(
        fmt::format("{}: longer than the limit of {} bytes", path.string(), max_bytes));
  };
  if (std::cmp_greater(size, max_bytes)) return too_long();

  std::string bytes;
  bytes.reserve(size);
  std::array<char, 65536> chunk;
  while (true) {
    const ssize_t count = read(fd, chunk.data(), chunk.size());
    if (count == 0) return bytes;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return ErrnoStatus(errno, path.native());
    bytes.append(chunk.data(), count);
    if (bytes.size() > max_bytes) return too_long();
  }
}

// Errors name `path`, which is `target` or a link to it.
absl::Status Replace(const fs::path& target, const fs::path& path, std::string_view bytes,
                     mode_t mode) {
  std::random_device random;
  const fs::path temporary =
      target.parent_path() / fmt::format("{}{:08x}{:08x}", kTemporaryPrefix, random(), random());
  UniqueFd fd(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!fd) return ErrnoStatus(errno, path.native());

  absl::Status status = At(path.native(), WriteAll(fd.get(), bytes));
  if (status.ok() && (close(fd.Release()) != 0 || rename(temporary.c_str(), target.c_str()) != 0)) {
    status = ErrnoStatus(errno, path.native());
  }
  if (!status.ok()) unlink(temporary.c_str());
  return status;
}

}  // namespace

void UniqueFd::Reset(int fd) {
  if (fd_ >= 0) close(fd_);
  fd_ = fd;
}

absl::Status ErrnoStatus(int error, std::string_view what) {
  return {
      absl::ErrnoToStatusCode(error),
      fmt::format("{}: {}{}", what, std::generic_category().message(error), LimitsBehind(error))};
}

absl::Status WriteAll(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return ErrnoStatus(errno, "cannot write");
    bytes.remove_prefix(written);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, size_t max_bytes) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat info{};
  if (!fd || fstat(fd.get(), &info) != 0) return ErrnoStatus(errno, path.native());
  return ReadAll(fd.get(), path, info.st_size, max_bytes);
}

absl::StatusOr<std::string> ReadOwnFile(const fs::path& path, size_t max_bytes) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat info{};
  if (fd ? fstat(fd.get(), &info) != 0 : errno != ELOOP && errno != ENOTDIR) {
    return ErrnoStatus(errno, path.native());
  }
  if (!S_ISREG(info.st_mode)) return ErrnoStatus(ENOENT, path.native());
  if (info.st_uid != geteuid()) {
    return absl::PermissionDeniedError(fmt::format("{} belongs to another user", path.native()));
  }
  return ReadAll(fd.get(), path, info.st_size, max_bytes);
}

absl::StatusOr<std::string> ReadSecretFile(const fs::path& path, size_t max_bytes) {
  std::error_code absent;
  const bool in_folder =
      path.parent_path().has_relative_path() && fs::is_directory(path.parent_path(), absent);
  if (in_folder || access(path.c_str(), F_OK) == 0) return ReadFile(path, max_bytes);
  if (errno == EACCES) return ErrnoStatus(EACCES, "cannot look in its folder");
  return absl::NotFoundError("there is no such file; give a file's path, and not what it holds");
}

absl::Status WriteFileAtomically(const fs::path& path, std::string_view bytes, mode_t mode) {
  if (struct stat info{}; stat(path.c_str(), &info) == 0) {
    if (!S_ISREG(info.st_mode)) {
      const UniqueFd fd(open(path.c_str(), O_WRONLY | O_CLOEXEC));
      if (!fd) return ErrnoStatus(errno, path.native());
      return At(path.native(), WriteAll(fd.get(), bytes));
    }
    mode &= info.st_mode | S_IRWXU;
  }
  // Replace what a link points to, and keep the link.
  std::error_code unresolved;
  const fs::path target = fs::canonical(path, unresolved);
  return Replace(unresolved ? path : target, path, bytes, mode);
}

absl::Status ReplacePrivateFile(const fs::path& path, std::string_view bytes) {
  return Replace(path, path, bytes, S_IRUSR | S_IWUSR);
}

bool IsTemporaryName(std::string_view name) {
  return name.starts_with(kTemporaryPrefix) && name.size() == kTemporaryPrefix.size() + 16 &&
         name.find_first_not_of("0123456789abcdef", kTemporaryPrefix.size()) == name.npos;
}

bool IsAt(int fd, const fs::path& path) {
  struct stat open{}, named{};
  return fstat(fd, &open) == 0 && stat(path.c_str(), &named) == 0 && open.st_dev == named.st_dev &&
         open.st_ino == named.st_ino;
}

bool LockWithin(int fd, std::chrono::milliseconds limit) {
  for (AwakeClock clock; flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
    if (clock.Read() >= limit) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace kcd
