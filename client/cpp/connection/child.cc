#include "client/cpp/connection/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "base/file.h"

namespace kcd::client {

absl::StatusOr<Child> Child::Spawn(const std::vector<std::string>& command,
                                   std::array<int, 3> stdio) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  // If the caller has closed its own stdio, a descriptor to pass may have one of their numbers.
  std::array<UniqueFd, 3> copies;
  for (int fd = 0; fd < 3; ++fd) {
    if (stdio[fd] < 0) {
      posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
    } else {
      copies[fd].Reset(fcntl(stdio[fd], F_DUPFD_CLOEXEC, 3));
      posix_spawn_file_actions_adddup2(&actions, copies[fd].get(), fd);
    }
  }
  posix_spawn_file_actions_addclosefrom_np(&actions, 3);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& argument : command) {
    arguments.push_back(const_cast<char*>(argument.c_str()));
  }
  arguments.push_back(nullptr);
  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, arguments[0], &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return ErrnoStatus(error, "cannot start " + command[0]);
  return Child(pid);
}

Child::~Child() {
  if (HasExited()) return;
  kill(pid_, SIGKILL);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void Child::KillGroup() {
  if (!HasExited()) kill(-pid_, SIGKILL);
}

bool Child::HasExited() {
  // An error means that the host program has reaped it, or ignores SIGCHLD.
  if (pid_ != 0 && waitpid(pid_, &wait_status_, WNOHANG) != 0) pid_ = 0;
  return pid_ == 0;
}

}  // namespace kcd::client
