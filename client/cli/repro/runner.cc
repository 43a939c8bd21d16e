#include "client/cli/repro/runner.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "absl/strings/ascii.h"
#include "base/environment.h"
#include "base/file.h"
#include "base/text.h"
#include "base/units.h"
#include "base/unix_socket.h"
#include "client/cpp/connection/own_daemon.h"
#include "client/cpp/repro/helper.h"
#include "client/cpp/repro/variables.h"
#include "client/cpp/runtime/kernel.h"
#include "client/cpp/runtime/plan_check.h"
#include "kernels/tools/tools.h"
#include "proto/support/request_file.h"
#include "proto/support/target.h"

namespace kcd::cli {
namespace {

using client::repro::AskHelper;
using client::repro::InputName;
using client::repro::kArtifact;
using client::repro::MakeFailure;
using client::repro::Task;
using Settings = google::protobuf::RepeatedPtrField<v1::Setting>;

std::string ValueOf(const Settings& settings, std::string_view name) {
  const auto found = std::ranges::find(settings, name, &v1::Setting::name);
  return found == settings.end() ? "" : found->value();
}

bool IsHost(const std::string& target) { return ParseTarget(target).value_or(Target{}).IsHost(); }

void TakeEnvironment(const v1::Repro& record, const Say& say) {
  for (const auto& [name, replayed] : client::repro::RecordedVariables()) {
    const std::string value = ValueOf(record.environment(), name);
    if (!replayed || value == VariableOrEmpty(name)) continue;
    if (value.empty()) {
      unsetenv(name);
    } else if (value.size() <= 8 && std::ranges::all_of(value, absl::ascii_isalnum)) {
      setenv(name, value.c_str(), 1);
      say(fmt::format("with {}={}, as it was recorded", name, value));
    }
  }
}

void CompareVersions(const v1::Repro& record, const v1::GetStatusResponse& status, const Say& say) {
  const v1::Repro::Origin& origin = record.origin();
  if (!origin.daemon_version().empty() && origin.daemon_version() != status.kcd_version()) {
    say(fmt::format("it was recorded with kcd {}, and this daemon is {}",
                    Quoted(origin.daemon_version()), status.kcd_version()));
  }
  const bool host = IsHost(record.request().target());
  const v1::Compiler& then = origin.compiler();
  const v1::Compiler& now = host ? status.host_compiler() : status.compiler();
  if (!then.fingerprint().empty() && then.fingerprint() != now.fingerprint() &&
      !now.name().empty()) {
    say(fmt::format("it was recorded with {}, and this daemon has {}{} {}; {} chooses the compiler",
                    Quoted(then.name() + " " + then.version()),
                    then.version() == now.version() ? "another build of " : "", now.name(),
                    now.version(), host ? "KCD_CXX" : "KCD_NVRTC"));
  }
}

// Only a repro may be longer than a request, so a checkpoint that is given by mistake is not read.
size_t MostBytesOf(const std::string& path) {
  std::error_code absent;
  if (!std::filesystem::is_regular_file(path, absent)) return client::repro::kMaxFileBytes;
  std::string start(1024, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return client::repro::LooksLikeRepro(start) ? client::repro::kMaxFileBytes : kMaxRequestFileBytes;
}

absl::StatusOr<uint64_t> ParseLimit(std::string_view flag, const std::string& text) {
  if (flag == "worker-memory") return ParseSize(text);
  KCD_ASSIGN_OR_RETURN(const std::chrono::nanoseconds time, ParseDuration(text));
  return time.count();
}

}  // namespace

absl::StatusOr<Repro> OpenRepro(const std::string& path, const std::string& target) {
  KCD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, MostBytesOf(path)));
  const auto read = [&]() -> absl::StatusOr<Repro> {
    Repro repro;
    if (client::repro::LooksLikeRepro(bytes) || path.ends_with(".repro")) {
      KCD_ASSIGN_OR_RETURN(repro, client::repro::Decode(bytes));
    } else {
      KCD_ASSIGN_OR_RETURN(*repro.record.mutable_request(), ParseRequest(bytes, path));
    }
    v1::CompileKernelRequest& request = *repro.record.mutable_request();
    if (!target.empty()) {
      KCD_ASSIGN_OR_RETURN(const Target parsed, ParseTarget(target));
      request.set_target(parsed.Name());
    }
    if (const absl::Status aimed = client::FillInTarget(request); !aimed.ok()) {
      return InvalidArgument("{}, or pass --target", Message(aimed));
    }
    return repro;
  };
  absl::StatusOr<Repro> repro = read();
  return repro.ok() ? repro : At(Printable(path), repro.status());
}

absl::StatusOr<std::unique_ptr<Runner>> Runner::Create(
    std::shared_ptr<client::Connection> connection, const v1::Repro& record, Say say) {
  KCD_ASSIGN_OR_RETURN(auto settings, connection->options().repros);
  auto runner =
      std::make_unique<Runner>(std::move(connection), std::move(settings), std::move(say));
  if (!record.has_origin()) return runner;
  TakeEnvironment(record, runner->say_);
  KCD_RETURN_IF_ERROR(runner->TakeLimits(record));
  return runner;
}

// A limit is taken only if it is lower than this machine's, so a file cannot exhaust that.
absl::Status Runner::TakeLimits(const v1::Repro& record) {
  // A repro that has its artifact needs no daemon.
  const auto channel = record.has_launch() ? connection_->Running(false) : connection_->Reach();
  if (!channel.ok()) return record.has_launch() ? absl::OkStatus() : channel.status();
  KCD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, (*channel)->GetStatus({}));
  CompareVersions(record, status, say_);
  const Failure::Kind kind = record.failure().kind();
  if (record.has_launch() || kind == Failure::KIND_REFUSED) return absl::OkStatus();

  std::vector<std::string> flags;
  for (const auto& [flag, variable] : {std::pair("compile-timeout", "KCD_COMPILE_TIMEOUT"),
                                       std::pair("worker-memory", "KCD_WORKER_MEMORY")}) {
    // If no daemon was running yet, the client was about to start one with its own variables.
    const std::string text = record.daemon_settings().empty()
                                 ? ValueOf(record.environment(), variable)
                                 : ValueOf(record.daemon_settings(), flag);
    const auto then = ParseLimit(flag, text);
    const auto now = ParseLimit(flag, ValueOf(status.settings(), flag));
    if (!then.ok() || *then == 0 || (now.ok() && *then == *now)) continue;
    if (now.ok() && *then < *now && kind != Failure::KIND_COMPILER) {
      flags.push_back(fmt::format("--{}={}", flag, text));
      say_(fmt::format("with a daemon of its own that has {}, as it was recorded", flags.back()));
    } else {
      say_(fmt::format("it was recorded with --{} {}, which this daemon does not have; {} sets it",
                       flag, Quoted(text), variable));
    }
  }
  return flags.empty() ? absl::OkStatus() : StartDaemon(flags);
}

absl::Status Runner::StartDaemon(const std::vector<std::string>& flags) {
  KCD_ASSIGN_OR_RETURN(const auto own, client::OwnDaemon::Find(connection_->options()));
  socket_ = own.socket.parent_path() / fmt::format("replay-{}.sock", getpid());
  const std::string address = "unix:" + socket_.string();
  // Should this process be killed, the daemon soon goes by itself.
  std::vector<std::string> command = {own.program, "--listen",    address, "--nvrtc",
                                      own.nvrtc,   "--idle-exit", "2m"};
  command.insert(command.end(), flags.begin(), flags.end());
  KCD_ASSIGN_OR_RETURN(client::Child child, client::Child::Spawn(command, {-1, -1, -1}));
  daemon_.emplace(std::move(child));
  for (AwakeClock clock; !ConnectUnix(socket_).ok();) {
    if (daemon_->HasExited() || clock.Read() > std::chrono::minutes(1)) {
      return absl::UnavailableError("a daemon with the repro's limits does not start");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  client::Options options = connection_->options();
  options.address = address;
  KCD_ASSIGN_OR_RETURN(connection_, client::Connection::Create(std::move(options)));
  return absl::OkStatus();
}

Runner::~Runner() {
  if (!daemon_) return;
  // Unlike one that is killed, it then removes its scratch folders.
  const auto channel = connection_->Running(false);
  const bool stopping = connection_->options().address.ends_with(socket_.native()) &&
                        channel.ok() && (*channel)->Stop({}).ok();
  for (int waits = 0; stopping && waits < 1000 && !daemon_->HasExited(); ++waits) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  std::error_code gone;
  for (const auto& file : {socket_, LockPathOf(socket_)}) std::filesystem::remove(file, gone);
}

size_t Runner::Workers() const {
  constexpr size_t kMost = 1024;
  const auto channel = connection_->Running(false);
  const auto status = channel.ok() ? (*channel)->GetStatus({}) : channel.status();
  return ParseCount(status.ok() ? ValueOf(status->settings(), "workers") : "", 1, kMost)
      .value_or(2);
}

absl::Status Runner::Compile(Repro& repro, bool no_cache, const client::Hooks& hooks) const {
  const std::string* recorded = repro.Find(kArtifact);
  if (recorded) {
    const absl::StatusOr<v1::Artifact> artifact = client::DecodeAndCheck(*recorded);
    if (!artifact.ok()) return DataLoss("its artifact: {}", Message(artifact.status()));
    if (!Serves(*artifact, repro)) {
      say_("its artifact is not for this request and target, so it is compiled anew");
    } else if (!IsHost(artifact->target()) || trusts_host_code_) {
      return absl::OkStatus();
    } else {
      // A daemon of one's own may make the very same code, which then needs no trust.
      Repro again = repro;
      again.attachments.erase(kArtifact);
      KCD_RETURN_IF_ERROR(Compile(again, no_cache, hooks));
      KCD_ASSIGN_OR_RETURN(const v1::Artifact fresh,
                           client::DecodeAndCheck(*again.Find(kArtifact)));
      if (!std::ranges::equal(fresh.modules(), artifact->modules(), {}, &v1::Module::image,
                              &v1::Module::image)) {
        say_(
            "its own artifact is native code, so one that was compiled here is run instead; pass "
            "--trust-host-code if you would load a library from the repro's author");
      }
      repro = std::move(again);
      return absl::OkStatus();
    }
  }
  v1::CompileKernelRequest request = repro.record.request();
  // The recorded driver is not this machine's.
  request.clear_call();
  request.mutable_call()->set_no_cache(no_cache);
  KCD_ASSIGN_OR_RETURN(auto response, connection_->Compile(std::move(request), hooks));
  repro.Attach(kArtifact, std::move(*response.mutable_artifact()));
  return absl::OkStatus();
}

// A backward pass reads results of its forward pass, for which random values would not do.
absl::Status Runner::AddForwardPass(Repro& repro, const client::Hooks& hooks) const {
  v1::CompileKernelRequest& request = *repro.record.mutable_request();
  const tools::KindTools& kind = tools::ToolsFor(request);
  const std::vector<std::string> saved = kind.SavedResults();
  const auto is_kept = [&](const std::string& name) { return repro.Find(InputName(name)); };
  std::optional<v1::CompileKernelRequest> earlier = kind.ForwardPass(request);
  if (!earlier || std::ranges::all_of(saved, is_kept)) return absl::OkStatus();

  Repro forward = repro;
  forward.attachments.erase(kArtifact);
  *forward.record.mutable_request() = *std::move(earlier);
  KCD_ASSIGN_OR_RETURN(forward, Compute(std::move(forward), hooks));
  for (const std::string& name : saved) {
    repro.attachments[InputName(name)] = forward.attachments[client::repro::ResultName(name)];
    kind.ListSavedResult(*FindTensor(forward.record.request(), name), request);
  }
  return absl::OkStatus();
}

absl::Status Runner::MakeReady(Repro& repro, const client::Hooks& hooks) const {
  KCD_ASSIGN_OR_RETURN(v1::Artifact artifact, client::DecodeAndCheck(*repro.Find(kArtifact)));
  const client::Launcher launcher(std::move(artifact));
  if (launcher.artifact().plan().steps().empty()) return FailedPrecondition("it has no `launch`");
  KCD_ASSIGN_OR_RETURN(const client::Device* device,
                       launcher.for_host() ? &client::HostDevice() : client::FindDevice(0));
  KCD_RETURN_IF_ERROR(launcher.CheckDevice(*device));
  KCD_RETURN_IF_ERROR(At("its forward pass", AddForwardPass(repro, hooks)));
  v1::Repro::Launch& launch = *repro.record.mutable_launch();
  if (settings_.ignore_non_float) launch.set_ignore_non_float(true);
  if (settings_.check_all) launch.set_check_all(true);
  v1::Repro::Origin& origin = *repro.record.mutable_origin();
  origin.set_device(Printable(device->name));
  origin.set_driver_version(device->driver ? device->driver->version : 0);
  return MakeUpInputs(launcher.artifact().plan(), repro);
}

absl::StatusOr<Outcome> Runner::Try(Repro repro, Depth depth, const client::Hooks& hooks) const {
  Outcome outcome{.repro = std::move(repro)};
  // A warm cache would hide a compile that fails only at a limit.
  const bool no_cache = depth == Depth::kCompile || daemon_;
  if (absl::Status status = Compile(outcome.repro, no_cache, hooks); !status.ok()) {
    const Failure::Kind kind = client::repro::KindOfCompileError(status);
    if (kind == Failure::KIND_UNSPECIFIED) return status;
    outcome.failure = MakeFailure(kind, Message(status));
  } else if (depth == Depth::kLaunch) {
    outcome.not_launched = MakeReady(outcome.repro, hooks);
  }
  if (outcome.failure || depth == Depth::kCompile || !outcome.not_launched.ok()) {
    outcome.repro.attachments.erase(kArtifact);
    return outcome;
  }
  const auto answer = AskHelper({Task::Action::kLaunch, Encode(outcome.repro)}, hooks);
  if (absl::IsAborted(answer.status())) {
    const std::string_view signal = Message(answer.status());
    outcome.failure = MakeFailure(
        Failure::KIND_CRASH,
        signal == "SIGALRM" ? fmt::format("the kernel did not end within {} s", kLaunchLimit)
                            : fmt::format("the process that ran the kernel died of {}", signal));
  } else if (!answer.ok()) {
    outcome.not_launched = answer.status();
  } else if (!answer->empty() && !outcome.failure.emplace().ParseFromString(*answer)) {
    return DataLoss("the launch's outcome does not parse");
  }
  return outcome;
}

absl::StatusOr<Repro> Runner::Compute(Repro repro, const client::Hooks& hooks) const {
  KCD_RETURN_IF_ERROR(Compile(repro, /*no_cache=*/false, hooks));
  KCD_RETURN_IF_ERROR(MakeReady(repro, hooks));
  KCD_ASSIGN_OR_RETURN(const std::string answer,
                       AskHelper({Task::Action::kCompute, Encode(repro)}, hooks));
  return client::repro::Decode(answer);
}

}  // namespace kcd::cli
