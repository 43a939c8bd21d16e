#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <system_error>

namespace kcd {

void UniqueFd::Reset(int fd) {
  if (fd_ >= 0) close(fd_);
  fd_ = fd;
}

absl::Status ErrnoStatus(int error, std::string_view what) {
  return {absl::ErrnoToStatusCode(error),
          fmt::format("{}: {}", what, std::generic_category().message(error))};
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

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t max_bytes) {
  const auto too_long = [&] {
    return absl::OutOfRangeError(
        fmt::format("{}: longer than the limit of {} bytes", path.string(), max_bytes));
  };
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat info{};
  if (!fd || fstat(fd.get(), &info) != 0) return ErrnoStatus(errno, path.native());
  if (std::cmp_greater(info.st_size, max_bytes)) return too_long();

  std::string bytes;
  bytes.reserve(info.st_size);
  std::array<char, 65536> chunk;
  while (true) {
    const ssize_t count = read(fd.get(), chunk.data(), chunk.size());
    if (count == 0) return bytes;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return ErrnoStatus(errno, path.native());
    bytes.append(chunk.data(), count);
    if (bytes.size() > max_bytes) return too_long();
  }
}

absl::StatusOr<std::string> ReadSecretFile(const std::filesystem::path& path, size_t max_bytes) {
  std::error_code absent;
  const bool in_folder = path.parent_path().has_relative_path() &&
                         std::filesystem::is_directory(path.parent_path(), absent);
  if (in_folder || access(path.c_str(), F_OK) == 0) return ReadFile(path, max_bytes);
  if (errno == EACCES) return ErrnoStatus(EACCES, "cannot look in its folder");
  return absl::NotFoundError("there is no such file; give a file's path, and not what it holds");
}

absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view bytes) {
  struct stat info{};
  if (stat(path.c_str(), &info) == 0 && !S_ISREG(info.st_mode)) {
    const UniqueFd fd(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (!fd) return ErrnoStatus(errno, path.native());
    return At(path.native(), WriteAll(fd.get(), bytes));
  }

  // Replace what a link points to, and keep the link.
  std::error_code unresolved;
  std::filesystem::path target = std::filesystem::canonical(path, unresolved);
  if (unresolved) target = path;

  std::random_device random;
  const std::filesystem::path temporary =
      target.parent_path() / fmt::format(".tmp-{:08x}{:08x}", random(), random());
  UniqueFd fd(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd) return ErrnoStatus(errno, path.native());

  absl::Status status = At(path.native(), WriteAll(fd.get(), bytes));
  if (status.ok() && (close(fd.Release()) != 0 || rename(temporary.c_str(), target.c_str()) != 0)) {
    status = ErrnoStatus(errno, path.native());
  }
  if (!status.ok()) unlink(temporary.c_str());
  return status;
}

bool IsTemporaryName(std::string_view name) {
  constexpr std::string_view kStart = ".tmp-";
  return name.starts_with(kStart) && name.size() == kStart.size() + 16 &&
         name.find_first_not_of("0123456789abcdef", kStart.size()) == name.npos;
}

}  // namespace kcd
