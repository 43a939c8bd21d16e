#include "client/cpp/connection/start_lock.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/private_folder.h"

namespace kcd::client {
namespace {

constexpr std::chrono::seconds kLongestPause{5};

}  // namespace

StartLock::~StartLock() { Release(); }

absl::StatusOr<bool> StartLock::Take() {
  if (!file_ || !IsAt(file_.get(), path_)) {
    Release();
    KCD_ASSIGN_OR_RETURN(file_, OpenPrivateFile(path_));
  }
  if (LockWithin(file_.get(), {})) {
    futimens(file_.get(), nullptr);
    return true;
  }
  std::error_code gone;
  const std::filesystem::file_time_type touch = std::filesystem::last_write_time(path_, gone);
  const AwakeClock::Duration now = clock_.Read();
  if (std::exchange(touch_, touch) != touch) seen_ = now;
  if (now - seen_ > kLongestPause) unlink(path_.c_str());
  return false;
}

// Closing would not unlock it while a process forked meanwhile has the descriptor.
void StartLock::Release() {
  if (file_) flock(file_.get(), LOCK_UN);
}

}  // namespace kcd::client
