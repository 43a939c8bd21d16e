#include "client/cpp/repro/recorder.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "base/environment.h"
#include "base/text.h"
#include "base/version.h"
#include "client/cpp/repro/folder.h"
#include "client/cpp/repro/helper.h"
#include "client/cpp/repro/variables.h"
#include "proto/support/artifact_file.h"
#include "proto/support/kind.h"
#include "proto/support/source_file.h"
#include "proto/support/target.h"

namespace kcd::client::repro {
namespace {

namespace fs = std::filesystem;

// A crash seldom depends on a large tensor's values, and often on a table's.
constexpr uint64_t kInputBytesBeforehand = uint64_t{16} << 20;

absl::StatusOr<v1::GetStatusResponse> AskDaemon(Connection& connection, const Hooks& hooks) {
  if (MayUseGrpc()) {
    // The system service may be running, and yet have left the request to the user's own daemon.
    if (const auto used = connection.LastUsed()) {
      if (auto status = used->GetStatus(hooks); status.ok()) return status;
    }
    KCD_ASSIGN_OR_RETURN(const auto channel, connection.Running(/*prefer_own=*/false));
    return channel->GetStatus(hooks);
  }
  KCD_ASSIGN_OR_RETURN(const std::string answer, AskHelper({.action = Task::Action::kDescribeDaemon,
                                                            .connection = connection.options()},
                                                           hooks));
  v1::GetStatusResponse status;
  if (!status.ParseFromString(answer)) return DataLoss("the daemon's status does not parse");
  return status;
}

// Another machine has a toolkit, but not the user's own headers that the daemon was pointed to.
void TakeInHeaders(v1::Repro& record) {
  std::vector<fs::path> folders;
  for (const v1::Setting& setting : record.daemon_settings()) {
    if (setting.name() != "cuda-headers") continue;
    const fs::path folder = setting.value();
    std::error_code absent;
    if (!fs::exists(folder / "cuda_fp16.h", absent) && !fs::exists(folder / "cuda/std", absent)) {
      folders.push_back(folder);
    }
  }
  if (folders.empty()) return;
  // A repro without those headers is better than none.
  TakeInFolders(folders, *record.mutable_request()->mutable_source()).IgnoreError();
}

// A binding's operands, and the stream on which it is launched.
class LaunchSite {
 public:
  LaunchSite(const Binding& binding, std::span<const Word> words, cuda::Handle stream)
      : binding_(binding), bound_(binding.bound()), words_(words), stream_(stream) {
    if (driver_) scope_.emplace(binding.device());
  }

  absl::StatusOr<bool> IsCapturing() const {
    int capturing = 0;
    if (!driver_) return false;
    KCD_RETURN_IF_ERROR(scope_->status());
    KCD_RETURN_IF_ERROR(
        driver_->Check(driver_->is_capturing(stream_, &capturing), "use the stream"));
    return capturing != 0;
  }

  absl::Status Wait() const {
    if (!driver_) return absl::OkStatus();
    const OutsideCapture outside(*driver_);
    KCD_RETURN_IF_ERROR(driver_->WaitFor(stream_, "run the kernel"));
    return scope_->context().TakeFaults();
  }

  absl::StatusOr<Repro> Describe() const {
    Operands operands{.words = {words_.begin(), words_.end()}};
    for (const BoundPlan::Tensor& tensor : bound_.tensors) {
      operands.layouts.push_back(tensor.passed ? std::optional(tensor.layout) : std::nullopt);
    }
    Repro repro;
    const Device& device = binding_.device();
    KCD_ASSIGN_OR_RETURN(*repro.record.mutable_request(),
                         RequestFor(binding_.artifact(), operands, device.sm_count));
    repro.record.mutable_origin()->set_device(Printable(device.name));
    if (driver_) repro.record.mutable_origin()->set_driver_version(driver_->version);
    *repro.record.mutable_origin()->mutable_compiler() =
        binding_.artifact().provenance().compiler();
    DescribeArguments(*repro.record.mutable_launch());
    repro.Attach(kArtifact, EncodeArtifact(binding_.artifact()));
    return repro;
  }

  // Attaches the inputs, or else the results, that have at most `limit` bytes each.
  absl::Status Copy(bool results, uint64_t limit, Repro& repro) const {
    for (int i = 0; i < plan().tensors_size(); ++i) {
      const v1::TensorOperand& tensor = plan().tensors(i);
      const uint64_t size = bound_.tensors[i].extent_bytes;
      if (size > limit || (results ? !IsWritten(tensor) : IsAllocatable(tensor))) continue;
      std::string bytes(size, '\0');
      if (size > 0 && driver_) {
        const OutsideCapture outside(*driver_);
        KCD_RETURN_IF_ERROR(driver_->Check(driver_->copy_to_host(bytes.data(), words_[i], size),
                                           "copy from the GPU"));
      } else {
        std::copy_n(std::bit_cast<const char*>(words_[i]), size, bytes.data());
      }
      repro.Attach(results ? ResultName(tensor.name()) : InputName(tensor.name()),
                   std::move(bytes));
    }
    return absl::OkStatus();
  }

 private:
  const v1::LaunchPlan& plan() const { return *bound_.plan; }

  void DescribeArguments(v1::Repro::Launch& launch) const {
    for (int i = 0; i < plan().scalars_size(); ++i) {
      const Word word = words_[plan().tensors_size() + i];
      v1::Repro::Launch::Scalar& scalar = *launch.add_scalars();
      scalar.set_name(plan().scalars(i).name());
      if (plan().scalars(i).dtype().starts_with("float")) {
        scalar.set_real(std::bit_cast<double>(word));
      } else {
        scalar.set_integer(static_cast<int64_t>(word));
      }
    }
    for (int i = 0; i < plan().tensors_size(); ++i) {
      for (const uint32_t input : plan().tensors(i).may_replace()) {
        if (words_[input] != words_[i] || bound_.tensors[i].extent_bytes == 0) continue;
        v1::Repro::Launch::Alias& alias = *launch.add_aliases();
        alias.set_output(plan().tensors(i).name());
        alias.set_input(plan().tensors(static_cast<int>(input)).name());
      }
    }
  }

  const Binding& binding_;
  const BoundPlan& bound_;
  const std::span<const Word> words_;
  const cuda::Handle stream_;
  // Null for the host.
  const cuda::Driver* const driver_ = binding_.device().driver;
  std::optional<ScopedContext> scope_;
};

// Why the binding's results cannot be checked, or null if they can.
const char* WhyUnchecked(const Binding& binding) {
  const v1::CompileKernelRequest& request = binding.artifact().provenance().request();
  if (!TraitsOf(request).has_reference) return "a kernel of this kind has no reference";
  // A check holds several copies of the tensors in host memory.
  uint64_t bytes = 0;
  for (const BoundPlan::Tensor& tensor : binding.bound().tensors) bytes += tensor.extent_bytes;
  return bytes > uint64_t{4} << 30 ? "its tensors pass the limit of 4 GiB" : nullptr;
}

// INTERNAL if the results differ from the reference.
absl::Status CheckResults(const LaunchSite& site, Repro repro) {
  KCD_RETURN_IF_ERROR(site.Copy(/*results=*/true, kMaxFileBytes, repro));
  const auto answer = AskHelper({.action = Task::Action::kCheck, .repro = Encode(repro)}, {});
  Failure failure;
  if (!answer.ok() || !failure.ParseFromString(*answer)) {
    return FailedPrecondition(
        "the kernel ran, but its result cannot be checked ({}); use smaller "
        "tensors, or a KCD_REPRO_LEVEL below 4",
        Message(answer.status()));
  }
  return answer->empty() ? absl::OkStatus() : absl::InternalError(failure.message());
}

}  // namespace

void DescribeSetting(Connection& connection, const Hooks& hooks, v1::Repro& record) {
  v1::Repro::Origin& origin = *record.mutable_origin();
  origin.set_kcd_version(std::string(kVersion));
  record.clear_environment();
  for (const Variable& variable : RecordedVariables()) {
    const std::optional<std::string> value = FindVariable(variable.name);
    if (!value) continue;
    v1::Setting& setting = *record.add_environment();
    setting.set_name(variable.name);
    setting.set_value(Printable(*value));
  }
  const absl::StatusOr<v1::GetStatusResponse> status = AskDaemon(connection, hooks);
  if (!status.ok()) return;
  origin.set_daemon_version(status->kcd_version());
  if (!origin.has_compiler()) {
    const bool host = ParseTarget(record.request().target()).value_or(Target{}).IsHost();
    *origin.mutable_compiler() = host ? status->host_compiler() : status->compiler();
  }
  *record.mutable_daemon_settings() = status->settings();
  const std::string& address = connection.options().address;
  if (record.request().has_source() && (address.empty() || address.starts_with("unix:"))) {
    TakeInHeaders(record);
  }
}

std::string ShellWord(const std::string& word) {
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || std::strchr("/._-+", c); };
  if (!word.empty() && std::ranges::all_of(word, plain)) return word;
  // A message escapes such a word, and in these quotes a shell undoes that.
  if (Printable(word) != word) return "$'" + absl::CEscape(word) + "'";
  return "'" + absl::StrReplaceAll(word, {{"'", "'\\''"}}) + "'";
}

absl::StatusOr<std::shared_ptr<Recorder>> Recorder::Create(std::shared_ptr<Connection> connection) {
  KCD_ASSIGN_OR_RETURN(Settings settings, connection->options().repros);
  return std::make_shared<Recorder>(std::move(settings), std::move(connection));
}

absl::Status Recorder::Compile(const v1::CompileKernelRequest& request, const Hooks& hooks,
                               const std::function<absl::Status()>& compile) const {
  const auto describe = [&] {
    Repro repro;
    *repro.record.mutable_request() = request;
    // Plain "host" would mean another CPU on another machine.
    if (const auto target = ParseTarget(request.target()); target.ok()) {
      repro.record.mutable_request()->set_target(target->Name());
    }
    DescribeSetting(*connection_, hooks, repro.record);
    return repro;
  };
  if (settings_.level >= Level::kBeforehand) KeepBeforehand("before-compile", describe(), hooks);
  absl::Status status = compile();
  const Failure::Kind kind = KindOfCompileError(status);
  // A refused request gets no repro: its error says what to change, and frontends send such
  // requests on purpose to learn what is allowed.
  const bool worth_it = kind != Failure::KIND_UNSPECIFIED && kind != Failure::KIND_REFUSED;
  return worth_it && settings_.level != Level::kOff ? Report(status, kind, describe(), hooks)
                                                    : status;
}

void Recorder::WarnIfUnchecked(const Binding& binding, const Hooks& hooks) const {
  const char* reason = settings_.level == Level::kCheck ? WhyUnchecked(binding) : nullptr;
  if (reason && hooks.warn) hooks.warn(fmt::format("the result is not checked, since {}", reason));
}

absl::Status Recorder::Launch(const std::shared_ptr<const Binding>& binding,
                              std::span<const Word> words, uint64_t workspace,
                              cuda::Handle stream) {
  const bool check = settings_.level == Level::kCheck && !WhyUnchecked(*binding);
  const bool first = IsNew(binding);
  const auto launch = [&] { return binding->Launch(words, workspace, stream); };
  if (!first && !check) return launch();

  KCD_RETURN_IF_ERROR(CheckWords(binding->bound(), words));
  const LaunchSite site(*binding, words, stream);
  KCD_ASSIGN_OR_RETURN(const bool capturing, site.IsCapturing());
  KCD_ASSIGN_OR_RETURN(Repro repro, site.Describe());
  repro.record.mutable_launch()->set_ignore_non_float(settings_.ignore_non_float);
  repro.record.mutable_launch()->set_check_all(settings_.check_all);
  if (!capturing) {
    KCD_RETURN_IF_ERROR(site.Wait());
    KCD_RETURN_IF_ERROR(
        site.Copy(/*results=*/false, check ? kMaxFileBytes : kInputBytesBeforehand, repro));
  }
  if (first) {
    DescribeSetting(*connection_, {}, repro.record);
    KeepBeforehand("before-launch", repro, {});
    NoteLaunch(binding);
  }
  absl::Status status = launch();
  if (capturing || absl::IsAborted(status) || absl::IsInvalidArgument(status)) return status;
  if (status.ok()) status = site.Wait();
  const bool ran = status.ok();
  if (ran && check) status = CheckResults(site, repro);
  if (ran && !absl::IsInternal(status)) return status;
  if (!first) DescribeSetting(*connection_, {}, repro.record);
  return Report(status, ran ? Failure::KIND_WRONG_RESULT : Failure::KIND_LAUNCH, std::move(repro),
                {});
}

bool Recorder::IsNew(const std::shared_ptr<const Binding>& binding) {
  const std::scoped_lock lock(mutex_);
  return !launched_.contains(binding.get());
}

void Recorder::NoteLaunch(const std::shared_ptr<const Binding>& binding) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(launched_, [](const auto& entry) { return entry.second.expired(); });
  launched_[binding.get()] = binding;
}

void Recorder::KeepBeforehand(std::string_view occasion, Repro repro, const Hooks& hooks) const {
  repro.LimitInputs(kInputBytesBeforehand);
  const absl::Status status = Keep(settings_, occasion, std::move(repro)).status();
  if (!status.ok() && hooks.warn)
    hooks.warn(fmt::format("no repro was written: {}", Message(status)));
}

absl::Status Recorder::Report(const absl::Status& status, Failure::Kind kind, Repro repro,
                              const Hooks& hooks) const {
  *repro.record.mutable_failure() = MakeFailure(kind, Message(status));
  std::string message = repro.record.failure().message();
  fs::path whole;
  const auto keep = [&](std::string_view what, std::string_view occasion,
                        const absl::StatusOr<Repro>& made) {
    const auto file = made.ok() ? Keep(settings_, occasion, *made, whole) : made.status();
    whole = file.value_or("");
    message +=
        file.ok() ? fmt::format("\nA {} was written. Run: kcdctl replay {}", what, ShellWord(*file))
                  : fmt::format("\nNo {} was written: {}", what, Message(file.status()));
    return file.ok();
  };
  const char* occasion = kind == Failure::KIND_WRONG_RESULT ? "wrong-result"
                         : kind == Failure::KIND_LAUNCH     ? "failed-launch"
                                                            : "failed-compile";
  if (keep("repro", occasion, repro) && settings_.level >= Level::kShrink &&
      settings_.shrink_time.count() > 0) {
    const auto limit = std::chrono::ceil<std::chrono::milliseconds>(settings_.shrink_time);
    const auto answer =
        AskHelper({Task::Action::kShrink, Encode(repro), connection_->options(), limit}, hooks);
    if (absl::IsCancelled(answer.status())) return answer.status();
    keep("smaller repro", "shrunk", answer.ok() ? Decode(*answer) : answer.status());
  }
  return {status.code(), message};
}

}  // namespace kcd::client::repro
