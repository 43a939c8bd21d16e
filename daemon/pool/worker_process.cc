#include "daemon/pool/worker_process.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

// Boost 1.81's Process headers do not include all that they use.
#include <boost/optional.hpp>
#include <boost/type_traits/decay.hpp>
#include <boost/type_traits/is_convertible.hpp>
// So these must come second.
#include <boost/asio/io_context.hpp>
#include <boost/process/v2/process.hpp>

#include "base/process_limits.h"

namespace kcd {
namespace {

namespace process = boost::process::v2;

// Its two threads, a host compiler's processes, and a few to leave for the daemon's own needs.
constexpr int kTasksOfWorker = 8;

// Only what loading a library needs is passed on. The rest could change a compile without changing
// its key, or belongs to the daemon alone, as systemd's variables do.
std::vector<std::string> WorkerEnvironment() {
  std::vector<std::string> variables = {"LC_ALL=C", "CUDA_CACHE_DISABLE=1"};
  for (const char* name : {"LD_LIBRARY_PATH", "ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"}) {
    if (const char* value = std::getenv(name))
      variables.push_back(fmt::format("{}={}", name, value));
  }
  return variables;
}

// An initialiser for Boost.Process.
struct ChildSetup {
  int socket;
  const char* const* environment;

  // Runs between fork and exec, where only system calls are safe.
  template <class Launcher>
  boost::system::error_code on_exec_setup(Launcher& launcher, const process::filesystem::path&,
                                          const char* const*) const {
    launcher.env = environment;
    if (dup2(socket, worker::kSocketFd) < 0 || dup2(STDERR_FILENO, STDOUT_FILENO) < 0 ||
        setpgid(0, 0) != 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) {
      return {errno, boost::system::system_category()};
    }
    return {};
  }
};

absl::StatusOr<int> Spawn(const std::filesystem::path& program,
                          const std::vector<std::string>& arguments, int socket) {
  const std::string what = "cannot start " + program.string();
  // Boost leaves a zombie behind a failed exec.
  if (access(program.c_str(), X_OK) != 0) return ErrnoStatus(errno, what);

  const std::vector<std::string> variables = WorkerEnvironment();
  std::vector<const char*> environment(variables.size() + 1);
  std::ranges::transform(variables, environment.begin(), &std::string::c_str);
  try {
    // The child takes its context's locks after the fork, so no other thread may know that context.
    boost::asio::io_context context;
    process::process child(context.get_executor(), process::filesystem::path(program.string()),
                           arguments, ChildSetup{socket, environment.data()});
    const int pid = child.id();
    child.detach();
    return pid;
  } catch (const boost::system::system_error& error) {
    return ErrnoStatus(error.code().value(), what);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerProcess>> WorkerProcess::Start(EventLoop& loop,
                                                                    const Settings& settings,
                                                                    Events events) {
  KCD_RETURN_IF_ERROR(At("cannot start a worker", CheckRoomForThreads(kTasksOfWorker)));
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return ErrnoStatus(errno, "cannot make a worker's socket");
  }
  UniqueFd ours(ends[0]);
  const UniqueFd theirs(ends[1]);
  ScratchFolder scratch;
  std::vector<std::string> arguments = {settings.nvrtc, settings.cxx, scratch.path()};
  arguments.insert(arguments.end(), settings.cuda_headers.begin(), settings.cuda_headers.end());
  KCD_ASSIGN_OR_RETURN(const int pid, Spawn(settings.worker_program, arguments, theirs.get()));
  return std::unique_ptr<WorkerProcess>(
      new WorkerProcess(loop, pid, std::move(ours), std::move(scratch), std::move(events)));
}

WorkerProcess::WorkerProcess(EventLoop& loop, int pid, UniqueFd socket, ScratchFolder scratch,
                             Events events)
    : pid_(pid),
      socket_(loop, std::move(socket)),
      scratch_(std::move(scratch)),
      events_(std::move(events)) {
  socket_.WhenReadable([this] { Read(); });
}

WorkerProcess::~WorkerProcess() {
  if (!reaped_) Reap();
}

void WorkerProcess::Send(const worker::Order& order) {
  outgoing_ = worker::EncodeFrame(order);
  sent_ = 0;
  Write();
}

void WorkerProcess::Kill() {
  if (!std::exchange(killed_, true)) kill(-pid_, SIGKILL);
}

void WorkerProcess::Read() {
  std::array<char, 65536> chunk;
  const ssize_t count = read(socket_.get(), chunk.data(), chunk.size());
  if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) {
    const auto on_exit = events_.on_exit;
    on_exit(Reap());
    return;
  }
  if (count > 0 && !killed_) reader_.Append({chunk.data(), static_cast<size_t>(count)});
  while (!killed_) {
    worker::Report report;
    const absl::StatusOr<bool> whole = reader_.Next(report);
    if (!whole.ok()) Kill();
    if (!whole.value_or(false)) break;
    events_.on_report(std::move(report));
  }
  socket_.WhenReadable([this] { Read(); });
}

void WorkerProcess::Write() {
  const ssize_t count =
      send(socket_.get(), outgoing_.data() + sent_, outgoing_.size() - sent_, MSG_NOSIGNAL);
  if (count < 0 && errno != EAGAIN && errno != EINTR) {
    Kill();
    return;
  }
  sent_ += std::max<ssize_t>(count, 0);
  if (sent_ < outgoing_.size()) {
    socket_.WhenWritable([this] { Write(); });
  } else {
    outgoing_ = std::string();
    sent_ = 0;
  }
}

WorkerProcess::Exit WorkerProcess::Reap() {
  Kill();  // One that is already exiting keeps its own status.
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  reaped_ = true;
  if (!WIFSIGNALED(status)) return {fmt::format("exited with status {}", WEXITSTATUS(status))};
  const int signal = WTERMSIG(status);
  const char* name = sigabbrev_np(signal);
  return {name ? fmt::format("was killed by SIG{}", name)
               : fmt::format("was killed by signal {}", signal),
          signal == SIGKILL || signal == SIGTERM};
}

}  // namespace kcd
