#include "client/cpp/tuning/tuner.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "base/text.h"
#include "base/version.h"
#include "client/cpp/common/fork_gate.h"
#include "client/cpp/tuning/benchmark_stream.h"
#include "client/cpp/tuning/calls.h"
#include "client/cpp/tuning/comparer.h"
#include "client/cpp/tuning/key.h"
#include "client/cpp/tuning/records.h"
#include "client/cpp/tuning/selection.h"

namespace kcd::client {
namespace {

// A turn is as many launches as last this long, which is far more than an event's error.
constexpr double kTurnSeconds = 500e-6;
constexpr double kMostLaunchesInTurn = 64;

// The caller's operands, with scratch in place of each tensor that the kernel writes.
class Scratch {
 public:
  static absl::StatusOr<Scratch> For(const BoundPlan& bound, const Operands& operands,
                                     BenchmarkStream& bench) {
    Scratch scratch(bound, operands, bench);
    for (int i = 0; i < bound.plan->tensors_size(); ++i) {
      if (!IsWritten(bound.plan->tensors(i))) continue;
      KCD_ASSIGN_OR_RETURN(scratch.words_[i],
                           bench.Allocate(bound.tensors[i].extent_bytes, operands.words[i]));
    }
    return scratch;
  }

  std::span<const Word> words() const { return words_; }

  // What is changed in place starts from the caller's values every time. With `poison`, an element
  // that the kernel fails to write does not keep an earlier kernel's result.
  absl::Status Launch(const Binding& kernel, uint64_t workspace, bool poison) const {
    for (int i = 0; i < bound_.plan->tensors_size(); ++i) {
      const v1::TensorOperand& tensor = bound_.plan->tensors(i);
      const uint64_t bytes = bound_.tensors[i].extent_bytes;
      if (IsAllocatable(tensor)) {
        if (poison && bytes > 0) KCD_RETURN_IF_ERROR(bench_.Poison(words_[i], bytes));
      } else if (IsWritten(tensor)) {
        KCD_RETURN_IF_ERROR(bench_.Copy(words_[i], operands_.words[i], bytes));
      }
    }
    return kernel.Launch(words_, workspace, bench_.stream());
  }

 private:
  Scratch(const BoundPlan& bound, const Operands& operands, BenchmarkStream& bench)
      : bound_(bound), operands_(operands), bench_(bench), words_(operands.words) {}

  const BoundPlan& bound_;
  const Operands& operands_;
  BenchmarkStream& bench_;
  std::vector<Word> words_;
};

class Tuner {
 public:
  Tuner(Kernel& kernel, const Binding& untuned, const Operands& operands, BenchmarkStream& bench,
        const Hooks& hooks, TuneReport& report)
      : kernel_(kernel),
        untuned_(untuned),
        operands_(operands),
        bench_(bench),
        hooks_(hooks),
        report_(report) {}

  // Fills in the report's candidates, and the choice and times of its record.
  absl::Status Run(const std::shared_ptr<Connection>& connection) {
    std::atomic<bool> abandoned = false;
    // Neither a bundle nor a repro should hold the comparer's kernel, so it goes straight to the
    // daemon.
    auto comparing = std::async(std::launch::async, [&] {
      const InsideForkGate inside;
      return Comparer::Compile(untuned_, CompilerOn(connection),
                               {.interrupted = [&] { return abandoned.load(); }});
    });
    const absl::Cleanup abandon = [&] {
      abandoned = true;
      if (comparing.valid()) AllowingForks([&] { comparing.wait(); });
    };
    KCD_ASSIGN_OR_RETURN(const auto request, kernel_.RequestFor(bench_.device(), operands_));
    KCD_ASSIGN_OR_RETURN(const auto candidates, CompileCandidates(*connection, request, hooks_));
    if (candidates.size() <= 1) return report_.candidates.emplace_back(), absl::OkStatus();
    while (comparing.wait_for(Hooks::kPollInterval) != std::future_status::ready) {
      KCD_RETURN_IF_ERROR(hooks_.Poll());
    }
    // The comparer is awaited before any candidate is loaded, since it fails if the daemon is not
    // trusted with host code.
    KCD_ASSIGN_OR_RETURN(Comparer comparer, comparing.get());
    KCD_RETURN_IF_ERROR(Load(candidates));

    KCD_ASSIGN_OR_RETURN(const Scratch scratch, Scratch::For(DefaultPlan(), operands_, bench_));
    KCD_RETURN_IF_ERROR(DropIncorrect(comparer, scratch));
    return TimeCandidates(scratch);
  }

 private:
  struct LoadedCandidate {
    std::shared_ptr<const Binding> binding;
    // Its position among the report's candidates.
    size_t index;
  };

  // Unlike `untuned_`, the default candidate was planned for these very operands, and so may order
  // its outputs' strides otherwise.
  const BoundPlan& DefaultPlan() const { return loaded_[0].binding->bound(); }

  absl::Status Load(const std::vector<v1::Candidate>& candidates) {
    uint64_t workspace_bytes = 0;
    for (const v1::Candidate& candidate : candidates) {
      const size_t index = report_.candidates.size();
      report_.candidates.push_back({candidate.configuration()});
      auto binding =
          candidate.has_artifact()
              ? kernel_.BindArtifact(candidate.artifact(), bench_.device(), operands_, hooks_)
              : absl::InternalError(Printable(candidate.failure()));
      const auto layout = &BoundPlan::Tensor::layout;
      if (binding.ok() && index > 0 &&
          !std::ranges::equal((*binding)->bound().tensors, DefaultPlan().tensors, {}, layout,
                              layout)) {
        binding = FailedPrecondition("its outputs have another layout");
      }
      if (binding.ok()) {
        workspace_bytes = std::max(workspace_bytes, (*binding)->bound().workspace_bytes);
        loaded_.push_back({*std::move(binding), index});
      } else if (index == 0) {
        return binding.status();
      } else {
        report_.candidates.back().dropped = Message(binding.status());
      }
    }
    KCD_ASSIGN_OR_RETURN(workspace_, bench_.Allocate(workspace_bytes));
    return absl::OkStatus();
  }

  absl::Status DropIncorrect(Comparer& comparer, const Scratch& found) {
    KCD_ASSIGN_OR_RETURN(const Scratch expected, Scratch::For(DefaultPlan(), operands_, bench_));
    KCD_RETURN_IF_ERROR(expected.Launch(*loaded_[0].binding, workspace_, /*poison=*/true));
    KCD_RETURN_IF_ERROR(bench_.Wait());
    for (const LoadedCandidate& candidate : std::span(loaded_).subspan(1)) {
      KCD_RETURN_IF_ERROR(hooks_.Poll());
      std::string& dropped = report_.candidates[candidate.index].dropped;
      absl::Status launched = found.Launch(*candidate.binding, workspace_, /*poison=*/true);
      // The fault may be another thread's, and must not be lost.
      if (absl::IsOutOfRange(launched)) return launched;
      if (launched.ok()) {
        KCD_ASSIGN_OR_RETURN(dropped, comparer.Difference(found.words(), expected.words(), bench_,
                                                          {.interrupted = hooks_.interrupted}));
      } else {
        dropped = Message(launched);
      }
    }
    std::erase_if(loaded_, [&](const LoadedCandidate& candidate) {
      return !report_.candidates[candidate.index].dropped.empty();
    });
    return absl::OkStatus();
  }

  absl::Status TimeCandidates(const Scratch& scratch) {
    int launches = 1;
    const TimeRound round =
        [&](std::span<const size_t> order) -> absl::StatusOr<std::vector<double>> {
      KCD_RETURN_IF_ERROR(hooks_.Poll());
      // The first turn is run twice: once to wake the device and to get ahead of it.
      KCD_ASSIGN_OR_RETURN(
          std::vector<double> seconds, bench_.Time(order.size() + 1, [&](size_t turn) {
            const Binding& binding = *loaded_[order[turn > 0 ? turn - 1 : 0]].binding;
            absl::Status status;
            for (int i = 0; i < launches && status.ok(); ++i) {
              status = scratch.Launch(binding, workspace_, /*poison=*/false);
            }
            return status;
          }));
      seconds.erase(seconds.begin());
      for (double& each : seconds) each /= launches;
      return seconds;
    };
    KCD_ASSIGN_OR_RETURN(const std::vector<double> first, round(std::array<size_t, 2>{}));
    const double once = std::max(std::ranges::min(first), kTurnSeconds / kMostLaunchesInTurn);
    launches = std::max(static_cast<int>(kTurnSeconds / once), 1);

    KCD_ASSIGN_OR_RETURN(const Selection selection, SelectFastest(loaded_.size(), round));
    for (size_t i = 0; i < loaded_.size(); ++i) {
      report_.candidates[loaded_[i].index].seconds = selection.seconds[i];
    }
    const TuneReport::Candidate& winner = report_.candidates[loaded_[selection.winner].index];
    report_.record.set_configuration(winner.configuration);
    report_.record.set_seconds(winner.seconds);
    report_.record.set_default_seconds(selection.seconds[0]);
    return absl::OkStatus();
  }

  Kernel& kernel_;
  const Binding& untuned_;
  const Operands& operands_;
  BenchmarkStream& bench_;
  const Hooks& hooks_;
  TuneReport& report_;
  // The default is the first.
  std::vector<LoadedCandidate> loaded_;
  uint64_t workspace_ = 0;
};

}  // namespace

absl::StatusOr<TuneReport> Tune(const std::shared_ptr<Connection>& connection, TunedKernel& tuned,
                                int ordinal, const Operands& operands, const TuneOptions& options,
                                const Hooks& hooks) {
  if (const char* reason = tuned.WhyNotTuned()) return TuneReport{.skipped = reason};
  Kernel& kernel = tuned.kernel();
  KCD_ASSIGN_OR_RETURN(const Device* device, kernel.DeviceAt(ordinal));
  const std::string key = tuned.KeyFor(*device, operands);
  const std::string& model = ModelOf(*device);

  TuneReport report;
  // A record that no longer fits is as good as none.
  const auto follow = [&](const std::optional<v1::TuningRecord>& record) -> absl::StatusOr<bool> {
    if (options.again || !record) return false;
    const absl::Status fits = tuned.Follow(*record, *device, operands, hooks);
    if (fits.ok()) report.record = *record;
    return absl::IsCancelled(fits) ? absl::StatusOr<bool>(fits) : fits.ok();
  };
  KCD_ASSIGN_OR_RETURN(bool followed, follow(UseTuningRecord(key, model, TuningEpoch())));
  if (followed) return report;
  if (options.bundles_only)
    return TuneReport{.skipped = "this process runs from its bundles alone"};

  KCD_ASSIGN_OR_RETURN(const auto untuned, kernel.BindIn("", *device, operands, hooks));
  if (untuned->bound().steps.empty()) return TuneReport{.skipped = "the outputs are empty"};
  BenchmarkStream bench(*device, options.stream);
  KCD_ASSIGN_OR_RETURN(const bool capturing, bench.IsCapturing());
  if (capturing) return TuneReport{.skipped = "a CUDA graph is being captured"};
  if (!MayUseGrpc()) {
    return FailedPrecondition(
        "a process that was forked after it used kcd cannot tune; tune in its parent, or start it "
        "by spawning");
  }

  // Two timings at once would poison each other's times, and could give one class two winners. It
  // is recursive since a hook may tune. A forked child does not get this far.
  static auto* const timing_mutex = new std::recursive_timed_mutex;
  std::unique_lock lock(*timing_mutex, std::defer_lock);
  while (!lock.try_lock_for(Hooks::kPollInterval)) KCD_RETURN_IF_ERROR(hooks.Poll());
  KCD_ASSIGN_OR_RETURN(followed, follow(UseTuningRecord(key, model, TuningEpoch())));
  if (followed) return report;

  // Another process, such as another rank of the same job, may have tuned it since this one began.
  KCD_ASSIGN_OR_RETURN(const auto records, ListTuningRecords(*connection, hooks));
  for (const v1::TuningRecord& record : records) {
    if (record.key() != key || record.device() != model) continue;
    KCD_ASSIGN_OR_RETURN(followed, follow(record));
    if (!followed) continue;
    AddTuningRecords({record}, Origin::kThisProcess);
    return report;
  }

  report.record.set_key(key);
  report.record.set_device(model);
  report.record.set_description(DescribeForRecord(kernel.artifact(), operands));
  report.record.set_kcd_version(std::string(kVersion));
  KCD_RETURN_IF_ERROR(Tuner(kernel, *untuned, operands, bench, hooks, report).Run(connection));
  KCD_RETURN_IF_ERROR(tuned.Follow(report.record, *device, operands, hooks));
  AddTuningRecords({report.record}, Origin::kThisProcess);
  report.stored = StoreTuningRecords(*connection, {report.record}, /*publish=*/false, hooks);
  if (absl::IsCancelled(report.stored)) return report.stored;
  return report;
}

absl::Status PrepareTuning(Connection& connection, v1::CompileKernelRequest request,
                           const Hooks& hooks) {
  if (connection.options().no_tuning || WhyNotTuned(request) || request.call().no_cache() ||
      !MayUseGrpc()) {
    return absl::OkStatus();
  }
  KCD_RETURN_IF_ERROR(FillInTarget(request));
  return CompileCandidates(connection, request, hooks).status();
}

}  // namespace kcd::client
