#include "client/cpp/repro/helper.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/locations.h"
#include "client/cpp/connection/child.h"
#include "client/cpp/repro/file.h"

namespace kcd::client::repro {

absl::StatusOr<Task> Task::Read(std::string_view bytes) {
  std::vector<std::string> parts =
      absl::StrSplit(absl::string_view(bytes.data(), bytes.size()), absl::MaxSplits('\0', 5));
  int64_t limit = 0;
  if (parts.size() != 6 || parts[0].size() != 1 || !absl::SimpleAtoi(parts[4], &limit)) {
    return InvalidArgument("{} is for libkcd's own use", kHelperCommand);
  }
  Options options = Options::FromEnvironment();
  options.address = parts[1];
  options.system_socket = parts[2];
  options.nvrtc_fallback = parts[3];
  return Task{static_cast<Action>(parts[0][0]), std::move(parts[5]), std::move(options),
              std::chrono::milliseconds(limit)};
}

absl::StatusOr<std::string> AskHelper(const Task& task, const Hooks& hooks) {
  KCD_ASSIGN_OR_RETURN(const std::filesystem::path kcdctl, FindProgram("kcdctl"));
  const UniqueFd question(memfd_create("kcd-task", MFD_CLOEXEC));
  const UniqueFd reply(memfd_create("kcd-answer", MFD_CLOEXEC));
  if (!question || !reply) return ErrnoStatus(errno, "cannot make a file in memory");
  const Options& options = task.connection;
  for (const std::string& part : {std::string(1, static_cast<char>(task.action)), options.address,
                                  options.system_socket.native(), options.nvrtc_fallback.native(),
                                  std::to_string(task.time_limit.count())}) {
    KCD_RETURN_IF_ERROR(WriteAll(question.get(), {part.c_str(), part.size() + 1}));
  }
  KCD_RETURN_IF_ERROR(WriteAll(question.get(), task.repro));

  KCD_ASSIGN_OR_RETURN(Child helper,
                       Child::Spawn({kcdctl, kHelperCommand}, {question.get(), reply.get(), -1}));
  for (; !helper.HasExited(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    KCD_RETURN_IF_ERROR(hooks.Poll());
  }
  if (const int status = helper.wait_status(); WIFSIGNALED(status)) {
    const char* name = sigabbrev_np(WTERMSIG(status));
    return absl::AbortedError(fmt::format("SIG{}", name ? name : "RT"));
  }
  KCD_ASSIGN_OR_RETURN(std::string answer,
                       ReadFile(fmt::format("/proc/self/fd/{}", reply.get()), kMaxFileBytes));
  if (answer.empty()) {
    return FailedPrecondition("{} gave no answer; check that it belongs to this libkcd",
                              kcdctl.string());
  }
  const auto code = static_cast<absl::StatusCode>(answer[0]);
  answer.erase(0, 1);
  if (code != absl::StatusCode::kOk) return absl::Status(code, answer);
  return answer;
}

}  // namespace kcd::client::repro
