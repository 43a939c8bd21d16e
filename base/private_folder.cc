#include "base/private_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

namespace kcd {

namespace fs = std::filesystem;

absl::Status MakePrivateFolders(const fs::path& folder) {
  int made = mkdir(folder.c_str(), S_IRWXU);
  if (made != 0 && errno == ENOENT && folder.has_parent_path()) {
    KCD_RETURN_IF_ERROR(MakePrivateFolders(folder.parent_path()));
    made = mkdir(folder.c_str(), S_IRWXU);
  }
  if (made != 0 && errno != EEXIST) return ErrnoStatus(errno, folder.native());
  // A umask can take away the owner's rights too.
  if (made == 0) chmod(folder.c_str(), S_IRWXU);
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> OpenPrivateFile(const fs::path& path, int flags) {
  constexpr mode_t kMode = S_IRUSR | S_IWUSR;
  UniqueFd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | flags, kMode));
  if (!file) return ErrnoStatus(errno, path.native());
  fchmod(file.get(), kMode);
  return file;
}

absl::Status CheckOwner(const fs::path& folder) {
  struct stat info{};
  if (stat(folder.c_str(), &info) != 0 || info.st_uid == geteuid()) return absl::OkStatus();
  return absl::PermissionDeniedError(
      fmt::format("{} belongs to another user, with uid {}, who could choose the code that you run",
                  folder.native(), info.st_uid));
}

absl::Status KeepPrivate(const fs::path& folder) {
  KCD_RETURN_IF_ERROR(CheckOwner(folder));
  struct stat info{};
  // What a link leads to may have other uses.
  if (lstat(folder.c_str(), &info) == 0 && S_ISDIR(info.st_mode) &&
      (info.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    chmod(folder.c_str(), S_IRWXU);
  }
  if (stat(folder.c_str(), &info) != 0 || (info.st_mode & (S_IWGRP | S_IWOTH)) == 0) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(fmt::format(
      "other users can write to {}, and could choose the code that you run", folder.native()));
}

}  // namespace kcd
