// kcd: the kernel compile daemon. docs/daemon.md is its manual.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sysexits.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <exception>
#include <system_error>

#include "base/locations.h"
#include "base/process_limits.h"
#include "daemon/daemon.h"
#include "daemon/on_demand.h"
#include "daemon/runtime/log.h"
#include "daemon/runtime/machine.h"
#include "daemon/toolchain/host_toolchain.h"
#include "daemon/toolchain/toolkit_headers.h"

namespace kcd {
namespace {

constexpr int kUsageError = 2;

// The room for threads is shared with the user's other processes, so it can be gone just after
// CheckRoomForThreads has found it. The daemon then ends with the limit's name.
void ExplainUncaughtErrors() {
  static const std::terminate_handler standard = std::set_terminate([] {
    try {
      if (const std::exception_ptr thrown = std::current_exception())
        std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      Log(LogLevel::kError, error.what() + LimitsBehind(error.code().value()));
      _exit(1);
    } catch (...) {
      standard();
    }
    standard();
  });
  // gRPC aborts instead of throwing.
  if (!kTaskLimit.IsLow()) return;
  static const std::string kHint = "kcd: aborted, perhaps because " + kTaskLimit.Describe() + "\n";
  std::signal(SIGABRT, [](int) {
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kHint.data(), kHint.size());
    _exit(1);
  });
}

// Before any thread starts, so that all inherit the mask. Returns a signalfd.
absl::StatusOr<UniqueFd> PrepareProcess() {
  // Or else a socket would take a closed stream's number, and be logged to.
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) {
      return ErrnoStatus(errno, "/dev/null");
    }
  }
  // Every client and every worker takes a descriptor.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  // A write that fails is an error to handle. A parent that ignores SIGCHLD passes that on, which
  // would hide how workers end.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);

  sigset_t stops;
  sigemptyset(&stops);
  sigaddset(&stops, SIGTERM);
  sigaddset(&stops, SIGINT);
  sigprocmask(SIG_BLOCK, &stops, nullptr);
  UniqueFd signals(signalfd(-1, &stops, SFD_CLOEXEC));
  if (!signals) return ErrnoStatus(errno, "cannot watch signals");
  return signals;
}

absl::Status Run(Settings& settings) {
  ExplainUncaughtErrors();
  KCD_ASSIGN_OR_RETURN(UniqueFd signals, PrepareProcess());
  KCD_ASSIGN_OR_RETURN(settings.nvrtc, FindNvrtc(settings.nvrtc));
  settings.cxx = FindHostCompiler(settings.cxx);
  if (settings.cuda_headers.empty()) settings.cuda_headers = FindHeaderFolders(settings.nvrtc);
  KCD_ASSIGN_OR_RETURN(settings.worker_program, FindProgram("kcd-worker"));
  if (settings.ready_dir.empty()) {
    settings.ready_dir = settings.worker_program.parent_path().parent_path() / "share/kcd/ready";
  }
  if (settings.on_demand) LeaveStartersJob(settings);
  DefaultWorkersTo(UsableCpus(), settings);
  return RunDaemon(settings, std::move(signals));
}

}  // namespace
}  // namespace kcd

int main(int argc, char** argv) {
  auto parsed = kcd::ParseSettings(argc, argv);
  if (!parsed.ok()) {
    kcd::Log(kcd::LogLevel::kError, kcd::Message(parsed.status()));
    return kcd::kUsageError;
  }
  if (const auto* shown = std::get_if<kcd::TextToShow>(&*parsed)) {
    std::fputs(shown->text.c_str(), stdout);
    return 0;
  }
  const absl::Status status = kcd::Run(std::get<kcd::Settings>(*parsed));
  if (status.ok()) return 0;
  kcd::Log(kcd::LogLevel::kError, kcd::Message(status));
  if (absl::IsUnauthenticated(status)) return kcd::kUsageError;
  return absl::IsAborted(status) ? EX_TEMPFAIL : 1;
}
