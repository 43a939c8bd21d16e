#include "client/cpp/connection/own_daemon.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <thread>

#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/locations.h"
#include "base/private_folder.h"
#include "base/process_limits.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "client/cpp/connection/child.h"
#include "client/cpp/connection/frozen.h"
#include "client/cpp/connection/start_lock.h"

namespace kcd::client {
namespace {

namespace fs = std::filesystem;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

constexpr auto kStartLimit = 60s;
// A start can fail by chance: it loses to a daemon started by hand, or is killed.
constexpr int kMaxStarts = 3;

// The shell stands between the caller and the daemon only while that starts, and exits if it does.
// Once the shell is killed the daemon is nobody's child, so it leaves the caller no zombie. What
// systemd told the caller is not meant for the daemon.
constexpr const char* kDetach =
    R"(unset NOTIFY_SOCKET LISTEN_FDS LISTEN_PID WATCHDOG_USEC WATCHDOG_PID JOURNAL_STREAM
"$@" & wait $!)";

// Whether the process has a lower hard limit than this one, and none that is higher.
bool IsMoreLimited(int pid) {
  bool lower = false;
  for (const ProcessLimit& limit : kJobLimits) {
    const rlim_t theirs = limit.HardLimitOf(pid), ours = limit.HardLimitOf(0);
    if (theirs > ours) return false;
    lower |= theirs < ours;
  }
  return lower;
}

// A daemon cannot raise the hard limits that it has from the client that started it. One that was
// started by hand may be meant to have them.
bool StopIfMoreLimited(const Channel& daemon, const Hooks& hooks) {
  if (!IsMoreLimited(daemon.pid())) return false;
  const absl::StatusOr<v1::GetStatusResponse> status = daemon.GetStatus(hooks);
  if (!status.ok() ||
      std::ranges::count(status->settings(), "on-demand", &v1::Setting::name) == 0) {
    return false;
  }
  return !absl::IsPermissionDenied(daemon.Stop(hooks));
}

absl::StatusOr<Child> Start(const OwnDaemon& daemon) {
  // Check the process limit here, since the shell would only say that it cannot fork.
  KCD_RETURN_IF_ERROR(CheckRoomForThreads(2));
  const fs::path log_path = LogPathOf(daemon.socket);
  // The log is replaced and not truncated, since an earlier daemon may still be writing to it.
  unlink(log_path.c_str());
  KCD_ASSIGN_OR_RETURN(const UniqueFd log, OpenPrivateFile(log_path, O_APPEND));
  return Child::Spawn({"/bin/sh", "-c", kDetach, "sh", daemon.program, "--on-demand", "--listen",
                       daemon.address(), "--nvrtc", daemon.nvrtc, "--idle-exit", "10m"},
                      {-1, log.get(), log.get()});
}

absl::Status StartFailure(std::string_view what, const fs::path& log) {
  constexpr size_t kLines = 5;
  const std::string text = ReadFile(log, size_t{1} << 20).value_or("");
  const std::vector<std::string> lines = absl::StrSplit(text, '\n', absl::SkipEmpty());
  std::string message = fmt::format("the daemon {}; its log is {}", what, log.string());
  for (const std::string& line : std::span(lines).last(std::min(lines.size(), kLines))) {
    message += "\n  " + Printable(line);
  }
  return absl::UnavailableError(message);
}

}  // namespace

absl::StatusOr<OwnDaemon> OwnDaemon::Find(const Options& options) {
  OwnDaemon daemon;
  KCD_ASSIGN_OR_RETURN(daemon.program, FindProgram("kcd"));
  absl::StatusOr<fs::path> nvrtc = FindNvrtc();
  if (!nvrtc.ok() && !options.nvrtc_fallback.empty() && !options.nvrtc_is_named) {
    if (auto other = FindNvrtc(options.nvrtc_fallback); other.ok()) nvrtc = std::move(other);
  }
  KCD_ASSIGN_OR_RETURN(daemon.nvrtc, std::move(nvrtc));
  KCD_ASSIGN_OR_RETURN(daemon.socket, UserSocketPath(daemon.program, daemon.nvrtc));
  return daemon;
}

absl::StatusOr<std::shared_ptr<Channel>> OwnDaemon::Connect(const Hooks& hooks) const {
  StartLock lock(socket.native() + ".start");
  AwakeClock clock;
  const auto keep_lock = [&] {
    lock.Take().IgnoreError();
    return !hooks.Poll().ok();
  };
  const Hooks waiting = Hooks{.interrupted = keep_lock}.Reading(clock);

  std::optional<Child> shell;
  for (int starts = 0;;) {
    // The lock is taken before the probe, or a daemon could come up between the two.
    KCD_ASSIGN_OR_RETURN(const bool locked, lock.Take());
    const bool may_start = locked && (!shell || shell->HasExited());
    if (ConnectUnix(socket).ok()) {
      // A daemon listens before it has loaded NVRTC, so it may yet fail to start.
      auto channel = Channel::Connect(address(), waiting);
      if (channel.ok() ? starts > 0 || !StopIfMoreLimited(**channel, waiting)
                       : !absl::IsUnavailable(channel.status())) {
        return channel;
      }
      // A frozen daemon may be part of a job that is suspended, and so is neither resumed nor
      // killed.
      if (may_start && IsFrozen(channel.status())) {
        for (const fs::path& file : {LockPathOf(socket), socket}) unlink(file.c_str());
      }
    } else if (may_start) {
      if (starts++ == kMaxStarts) return StartFailure("exited as it started", LogPathOf(socket));
      KCD_ASSIGN_OR_RETURN(Child child, Start(*this));
      shell.emplace(std::move(child));
    }
    const AwakeClock::Duration waited = clock.Read();
    if (waited > kStartLimit) {
      return StartFailure("did not answer within a minute", LogPathOf(socket));
    }
    KCD_RETURN_IF_ERROR(hooks.Poll());
    std::this_thread::sleep_for(
        std::clamp<AwakeClock::Duration>(waited / 50, 1ms, Hooks::kPollInterval));
  }
}

}  // namespace kcd::client
