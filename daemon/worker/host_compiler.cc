#include "daemon/worker/host_compiler.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "base/awake_clock.h"
#include "base/file.h"
#include "daemon/worker/protocol.h"

namespace kcd::worker {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxOutputBytes = size_t{1} << 20;

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Until the pipe closes, but keeping only its start. Nothing if that takes longer than `limit`.
std::optional<std::string> Drain(int fd, std::optional<std::chrono::seconds> limit) {
  std::string output;
  std::array<char, 4096> chunk;
  for (AwakeClock clock; !limit || clock.Read() < *limit;) {
    pollfd readable{.fd = fd, .events = POLLIN};
    if (poll(&readable, 1, AwakeClock::kLongestStep.count()) <= 0) continue;
    const ssize_t count = read(fd, chunk.data(), chunk.size());
    if (count == 0 || (count < 0 && errno != EINTR)) return output;
    if (count > 0 && output.size() < kMaxOutputBytes) output.append(chunk.data(), count);
  }
  return std::nullopt;
}

absl::Status WriteSource(const fs::path& folder, const v1::SourceFile& file) {
  const fs::path path = folder / file.name();
  std::error_code seen_below;
  fs::create_directories(path.parent_path(), seen_below);
  const UniqueFd fd(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  return fd ? WriteAll(fd.get(), file.text()) : ErrnoStatus(errno, path.string());
}

// The compiler sees only relative paths, so that no path is in what it makes.
absl::StatusOr<Report> Compile(const fs::path& compiler, const v1::ModuleInputs& inputs,
                               const fs::path& folder) {
  // A scratch folder that was removed is not made again.
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    return ErrnoStatus(errno, folder.native());
  KCD_RETURN_IF_ERROR(WriteSource(folder, inputs.source()));
  for (const v1::SourceFile& header : inputs.headers()) {
    KCD_RETURN_IF_ERROR(WriteSource(folder, header));
  }
  std::vector<std::string> arguments = {inputs.source().name(), "-I.", "-o", "module.so"};
  arguments.insert(arguments.end(), inputs.options().begin(), inputs.options().end());
  KCD_ASSIGN_OR_RETURN(CompilerRun run, RunCompiler(compiler, std::move(arguments), folder));
  Report report;
  if (!run.succeeded) {
    report.set_rejected(std::move(run.output));
    return report;
  }
  v1::Module module;
  KCD_ASSIGN_OR_RETURN(*module.mutable_image(), ReadFile(folder / "module.so", kMaxFrameBytes / 2));
  module.set_log(std::move(run.output));
  report.set_compiled(module.SerializeAsString());
  return report;
}

}  // namespace

absl::StatusOr<CompilerRun> RunCompiler(const fs::path& compiler,
                                        std::vector<std::string> arguments, const fs::path& folder,
                                        std::optional<std::chrono::seconds> limit) {
  const std::string what = "cannot start " + compiler.string();
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoStatus(errno, what);
  const UniqueFd ours(ends[0]);
  UniqueFd theirs(ends[1]);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] { posix_spawn_file_actions_destroy(&actions); };
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDERR_FILENO);
  posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());

  arguments.insert(arguments.begin(), compiler);
  std::vector<std::string> environment = {
      "LC_ALL=C", "TMPDIR=.",
      fmt::format("PATH={}:/usr/bin:/bin", compiler.parent_path().string())};
  pid_t pid = 0;
  if (const int error = posix_spawn(&pid, compiler.c_str(), &actions, nullptr,
                                    Pointers(arguments).data(), Pointers(environment).data())) {
    return ErrnoStatus(error, what);
  }
  theirs.Reset();
  std::optional<std::string> output = Drain(ours.get(), limit);
  if (!output) kill(pid, SIGKILL);
  int status = -1;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  if (output) return CompilerRun{.succeeded = status == 0, .output = *std::move(output)};
  return absl::DeadlineExceededError(fmt::format("{} does not end", compiler.string()));
}

Report CompileForHost(const fs::path& compiler, const v1::ModuleInputs& inputs,
                      const fs::path& scratch) {
  absl::StatusOr<Report> report =
      FailedPrecondition("there is no folder to compile in; check the daemon's XDG_RUNTIME_DIR");
  if (!scratch.empty()) {
    report = Compile(compiler, inputs, scratch / "host");
    std::error_code gone_with_the_worker;
    fs::remove_all(scratch / "host", gone_with_the_worker);
  }
  if (report.ok()) return *std::move(report);
  Report failure;
  failure.set_rejected(fmt::format("error: {}", Message(report.status())));
  return failure;
}

}  // namespace kcd::worker
