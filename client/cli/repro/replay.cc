// `replay`, and the helper process in which kernels are launched and checked.

#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

#include "base/file.h"
#include "base/text.h"
#include "client/cli/repro/commands.h"
#include "client/cli/repro/sameness.h"
#include "client/cli/repro/shrinker.h"
#include "client/cli/support/output.h"
#include "client/cpp/repro/helper.h"
#include "proto/support/kind.h"

namespace kcd::cli {
namespace {

using client::repro::Task;

absl::StatusOr<std::string> Answer(const Task& task) {
  KCD_ASSIGN_OR_RETURN(const auto connection, client::Connection::Create(task.connection));
  if (task.action == Task::Action::kDescribeDaemon) {
    KCD_ASSIGN_OR_RETURN(const auto channel, connection->Running(/*prefer_own=*/false));
    KCD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, channel->GetStatus({}));
    return status.SerializeAsString();
  }
  KCD_ASSIGN_OR_RETURN(Repro repro, client::repro::Decode(task.repro));
  if (task.action == Task::Action::kShrink) {
    KCD_ASSIGN_OR_RETURN(const auto runner,
                         Runner::Create(connection, repro.record, [](const auto&) {}));
    KCD_ASSIGN_OR_RETURN(const Shrunk shrunk,
                         Shrink(*runner, std::move(repro), {.time_limit = task.time_limit}));
    return Encode(shrunk.repro);
  }
  std::optional<Failure> failure;
  if (task.action != Task::Action::kCheck) {
    KCD_ASSIGN_OR_RETURN(failure, LaunchHere(repro));
  }
  if (task.action == Task::Action::kCompute) {
    if (failure) return FailedPrecondition("{}", failure->message());
    return Encode(repro);
  }
  if (!failure) {
    KCD_ASSIGN_OR_RETURN(failure, CheckAttachedResults(repro));
  }
  return failure ? failure->SerializeAsString() : "";
}

// What a launch that went well has shown.
std::string Finding(const Outcome& outcome, Runner::Depth depth) {
  const v1::CompileKernelRequest& request = outcome.repro.record.request();
  if (depth == Runner::Depth::kCompile) return "it compiles";
  if (!outcome.not_launched.ok()) {
    return fmt::format("it compiles, and was not launched: {}", Message(outcome.not_launched));
  }
  return TraitsOf(request).has_reference ? "it runs, and its results match the reference"
                                         : "it runs, and has no reference to be checked against";
}

}  // namespace

absl::Status ServeHelper() {
  // Crashes are expected here, and nobody wants an answer once the caller has gone.
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  KCD_ASSIGN_OR_RETURN(std::string question,
                       ReadFile("/proc/self/fd/0", client::repro::kMaxFileBytes));
  KCD_ASSIGN_OR_RETURN(const Task task, Task::Read(std::exchange(question, {})));
  // A kernel's printf must not reach the answer.
  const UniqueFd reply(dup(STDOUT_FILENO));
  dup2(STDERR_FILENO, STDOUT_FILENO);
  const absl::StatusOr<std::string> answer = Answer(task);
  // ABORTED is how the caller hears of a crash.
  const auto code = absl::IsAborted(answer.status()) ? absl::StatusCode::kFailedPrecondition
                                                     : answer.status().code();
  KCD_RETURN_IF_ERROR(WriteAll(reply.get(), std::string(1, static_cast<char>(code))));
  return WriteAll(reply.get(), answer.ok() ? *answer : Message(answer.status()));
}

absl::Status Replay(const std::shared_ptr<client::Connection>& connection,
                    const ReproOptions& options) {
  KCD_ASSIGN_OR_RETURN(const Repro repro, OpenRepro(options.file, options.target));
  const v1::Repro& record = repro.record;
  const std::string place = Printable(options.file);
  const Say say = [&](const std::string& text) { Complain(At(place, absl::UnknownError(text))); };
  KCD_ASSIGN_OR_RETURN(const auto runner, Runner::Create(connection, record, say));
  if (options.trust_host_code) runner->TrustHostCode();
  const auto depth =
      FailsAtCompile(record.failure()) ? Runner::Depth::kCompile : Runner::Depth::kLaunch;
  const absl::StatusOr<Outcome> outcome = runner->Try(repro, depth, {});
  KCD_RETURN_IF_ERROR(At(place, outcome.status()));

  const v1::Repro::Origin& now = outcome->repro.record.origin();
  if (!record.origin().device().empty() && record.origin().device() != now.device()) {
    say(fmt::format("it was recorded on {}, and this is {}", Quoted(record.origin().device()),
                    now.device()));
  }
  for (const auto& [name, bytes] : outcome->repro.attachments) {
    if (record.has_launch() && name != client::repro::kArtifact &&
        repro.Find(name) != bytes.get()) {
      say(fmt::format("its {} was not kept, so it is made up", Quoted(name)));
    }
  }
  if (const std::optional<Failure>& failure = outcome->failure) {
    const char* how = !record.has_failure() ? "it fails"
                      : FailsAlike(record.failure(), *failure, record.request().has_source())
                          ? "it fails as it was recorded"
                          : "it fails, but not as it was recorded";
    return absl::InternalError(fmt::format("{}: {}: {}", place, how, failure->message()));
  }
  if (record.has_launch() && !outcome->not_launched.ok()) {
    return FailedPrecondition(
        "{}: it cannot be launched here: {}; --target compiles it for another device", place,
        Message(outcome->not_launched));
  }
  fmt::print("{}: {}{}\n", place, record.has_failure() ? "the failure does not happen here: " : "",
             Printable(Finding(*outcome, depth)));
  return absl::OkStatus();
}

}  // namespace kcd::cli
