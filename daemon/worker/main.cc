// kcd-worker LIBNVRTC CXX SCRATCH [HEADER_FOLDER]...
//
// Compiles what arrives on its socket, one order at a time, until that closes.

#include <fcntl.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>

#include "base/file.h"
#include "daemon/worker/host_compiler.h"
#include "daemon/worker/nvrtc.h"
#include "daemon/worker/protocol.h"
#include "daemon/worker/sandbox.h"
#include "proto/support/target.h"

namespace kcd::worker {
namespace {

void PrepareProcess() {
  closefrom(STDERR_FILENO + 1);
  umask(S_IRWXG | S_IRWXO);
  // Ctrl-C is for the daemon, which needs its workers to drain. A process group in the background
  // may be stopped for writing to the terminal.
  std::signal(SIGINT, SIG_IGN);
  std::signal(SIGTTOU, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  // Writing a core would hold up the retry.
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  // A small compile frees some 5 MB at its end. Giving that back, to fault it in again for the
  // next, would take a fifteenth of its time.
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  // When the host runs out of memory, a worker is the cheapest thing on it to lose.
  if (const UniqueFd score(open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC)); score) {
    WriteAll(score.get(), "1000").IgnoreError();
  }
}

absl::Status Send(const Report& report) { return WriteAll(kSocketFd, EncodeFrame(report)); }

// False once the daemon has closed the socket.
absl::StatusOr<bool> Receive(FrameReader& reader, Order& order) {
  std::array<char, 65536> chunk;
  while (true) {
    KCD_ASSIGN_OR_RETURN(const bool whole, reader.Next(order));
    if (whole) return true;
    const ssize_t count = read(kSocketFd, chunk.data(), chunk.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    reader.Append({chunk.data(), static_cast<size_t>(count)});
  }
}

absl::Status Serve(const char* library, const std::filesystem::path& cxx, Sandbox::Rules rules) {
  // A compiler's other programs, libraries and headers lie beside its bin folder.
  if (std::error_code absent; std::filesystem::exists(cxx, absent)) {
    const auto prefix = std::filesystem::canonical(cxx, absent).parent_path().parent_path();
    if (prefix != "/" && prefix != "/usr") rules.programs = {prefix};
  }
  Report report;
  KCD_ASSIGN_OR_RETURN(Nvrtc nvrtc, Nvrtc::Load(library));
  nvrtc.SearchIn(rules.headers);
  // Not the daemon's folder, where a compiler would look for headers.
  if (chdir(rules.scratch.c_str()) != 0 && chdir("/") != 0) return ErrnoStatus(errno, "/");
  setenv("TMPDIR", rules.scratch.c_str(), 1);
  Sandbox sandbox;
  KCD_RETURN_IF_ERROR(sandbox.Enter(rules));
  *report.mutable_hello() = nvrtc.hello();
  report.mutable_hello()->set_landlock(sandbox.has_landlock());
  report.mutable_hello()->set_seccomp(sandbox.has_seccomp());
  KCD_RETURN_IF_ERROR(Send(report));
  KCD_RETURN_IF_ERROR(nvrtc.WarmUp());
  report.set_ready(true);
  KCD_RETURN_IF_ERROR(Send(report));

  FrameReader reader;
  while (true) {
    Order order;
    KCD_ASSIGN_OR_RETURN(const bool more, Receive(reader, order));
    if (!more) return absl::OkStatus();
    report.set_accepted(true);
    KCD_RETURN_IF_ERROR(Send(report));
    if (ParseTarget(order.target()).value_or(Target{}).IsHost()) {
      // The daemon's death must now end the compiler too, which SIGKILL would leave running.
      std::signal(SIGHUP, [](int) { kill(0, SIGKILL); });
      prctl(PR_SET_PDEATHSIG, SIGHUP);
      sandbox.RunHostCompiler([&] { report = CompileForHost(cxx, order.inputs(), rules.scratch); });
      prctl(PR_SET_PDEATHSIG, SIGKILL);
    } else {
      report = nvrtc.Compile(order);
    }
    KCD_RETURN_IF_ERROR(Send(report));
  }
}

}  // namespace
}  // namespace kcd::worker

int main(int argc, char** argv) {
  namespace worker = kcd::worker;
  struct stat info{};
  if (argc < 4 || fstat(worker::kSocketFd, &info) != 0 || !S_ISSOCK(info.st_mode)) {
    std::fputs("kcd-worker is started by kcd; run that instead\n", stderr);
    return 2;
  }
  worker::PrepareProcess();
  const absl::Status status =
      worker::Serve(argv[1], argv[2], {.headers = {argv + 4, argv + argc}, .scratch = argv[3]});
  if (!status.ok()) {
    worker::Report report;
    report.set_fatal(std::string(kcd::Message(status)));
    worker::Send(report).IgnoreError();
  }
  // What libraries do at exit, such as a search for leaks, may not work in the sandbox.
  _exit(status.ok() ? 0 : 1);
}
