#include "daemon/pool/scratch_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "base/locations.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "scratch-";

UniqueFd OpenFolder(const fs::path& path) {
  return UniqueFd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW));
}

}  // namespace

ScratchFolder::ScratchFolder() {
  const absl::StatusOr<fs::path> parent = UserFolder();
  // Another daemon may take the folder for an abandoned one until it is locked.
  while (parent.ok() && !lock_) {
    std::string path = *parent / fmt::format("{}XXXXXX", kPrefix);
    if (!mkdtemp(path.data())) return;
    UniqueFd lock = OpenFolder(path);
    if (!lock && errno != ENOENT) {
      rmdir(path.c_str());
      return;
    }
    if (!LockWithin(lock.get(), {}) || !IsAt(lock.get(), path)) continue;
    path_ = path;
    lock_ = std::move(lock);
  }
}

ScratchFolder::~ScratchFolder() {
  std::error_code left_to_the_next_daemon;
  if (lock_) fs::remove_all(path_, left_to_the_next_daemon);
}

void ScratchFolder::RemoveAbandoned() {
  std::error_code error, ignored;
  for (fs::directory_iterator it(UserFolder().value_or(""), error); !error && it != fs::end(it);
       it.increment(error)) {
    if (!it->path().filename().native().starts_with(kPrefix)) continue;
    const UniqueFd lock = OpenFolder(*it);
    if (lock && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) fs::remove_all(*it, ignored);
  }
}

}  // namespace kcd
