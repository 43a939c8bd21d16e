#include "daemon/listen/socket_claim.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "base/awake_clock.h"
#include "base/private_folder.h"
#include "base/unix_socket.h"

namespace kcd {

namespace fs = std::filesystem;

absl::Status AddressInUse() {
  return absl::AlreadyExistsError(
      "the address is already in use, most likely by another kcd; stop that, or --listen "
      "elsewhere");
}

absl::StatusOr<SocketClaim> SocketClaim::Take(const fs::path& path,
                                              std::chrono::milliseconds patience) {
  const fs::path lock_path = LockPathOf(path);
  for (AwakeClock clock;; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    KCD_ASSIGN_OR_RETURN(UniqueFd lock, OpenPrivateFile(lock_path));
    const bool locked = flock(lock.get(), LOCK_EX | LOCK_NB) == 0;
    if (!locked && errno != EWOULDBLOCK) return ErrnoStatus(errno, lock_path.native());
    const bool held = locked && IsAt(lock.get(), lock_path);

    struct stat info{};
    const bool foreign_file = lstat(path.c_str(), &info) == 0 && !S_ISSOCK(info.st_mode);
    if (foreign_file || ConnectUnix(path).ok()) {
      if (held) unlink(lock_path.c_str());
      if (!foreign_file) return AddressInUse();
      return FailedPrecondition("a file that is not a socket is there; choose another path");
    }
    if (held) return SocketClaim(path, std::move(lock));
    // A holder that does not listen is about to, or is about to leave.
    if (clock.Read() >= patience) return AddressInUse();
  }
}

SocketClaim::~SocketClaim() {
  // If the folder was cleared meanwhile, the files in it now are another daemon's.
  if (!lock_ || !IsAt(lock_.get(), LockPathOf(path_))) return;
  if (std::error_code gone; fs::is_socket(path_, gone)) unlink(path_.c_str());
  unlink(LockPathOf(path_).c_str());
}

bool SocketClaim::IsIntact() const {
  std::error_code gone;
  return IsAt(lock_.get(), LockPathOf(path_)) && fs::is_socket(path_, gone);
}

}  // namespace kcd
