#include <algorithm>
#include <chrono>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>

#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/support/trial.h"
#include "kernels/tools/tools.h"

namespace kcd::cli {
namespace {

// Long enough that the wait at a batch's end does not show.
constexpr double kBatchSeconds = 0.01;
constexpr double kTotalSeconds = 0.5;
constexpr size_t kFewestBatches = 5;

absl::StatusOr<double> SecondsFor(const Trial& trial, int64_t launches) {
  const auto start = std::chrono::steady_clock::now();
  KCD_RETURN_IF_ERROR(trial.Launch(launches));
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The seconds of one launch in each batch, from the least up. Finding the batch's size warms up.
absl::StatusOr<std::vector<double>> Measure(const Trial& trial) {
  KCD_RETURN_IF_ERROR(trial.Launch());
  int64_t launches = 1;
  for (;; launches *= 2) {
    KCD_ASSIGN_OR_RETURN(const double seconds, SecondsFor(trial, launches));
    if (seconds >= kBatchSeconds) break;
  }
  std::vector<double> times;
  for (double total = 0; total < kTotalSeconds || times.size() < kFewestBatches;) {
    KCD_ASSIGN_OR_RETURN(const double seconds, SecondsFor(trial, launches));
    times.push_back(seconds / static_cast<double>(launches));
    total += seconds;
  }
  std::ranges::sort(times);
  return times;
}

double CountOf(const client::Layout& layout) {
  return std::accumulate(layout.sizes.begin(), layout.sizes.end(), 1.0, std::multiplies<double>());
}

// Each distinct element counts once, or twice if it is changed in place. Of a table that is only
// looked up, no more count than the largest other tensor has.
uint64_t BytesMoved(const Trial& trial) {
  const client::BoundPlan& bound = trial.binding.bound();
  const v1::CompileKernelRequest& request = trial.artifact.provenance().request();
  const std::set<std::string> tables = tools::ToolsFor(request).Tables(request);
  const auto is_table = [&](int i) { return tables.contains(bound.plan->tensors(i).name()); };
  double most_looked_up = 0;
  for (int i = 0; i < bound.plan->tensors_size(); ++i) {
    if (!is_table(i)) most_looked_up = std::max(most_looked_up, CountOf(bound.tensors[i].layout));
  }
  uint64_t total = 0;
  for (int i = 0; i < bound.plan->tensors_size(); ++i) {
    const client::BoundPlan::Tensor& tensor = bound.tensors[i];
    const double count = CountOf(tensor.layout);
    const double bytes =
        (is_table(i) ? std::min(count, most_looked_up) : count) * tensor.layout.element_bytes;
    const bool twice = bound.plan->tensors(i).access() == v1::TensorOperand::ACCESS_READ_WRITE;
    total += static_cast<uint64_t>(std::min(bytes, static_cast<double>(tensor.extent_bytes))) *
             (twice ? 2 : 1);
  }
  return total;
}

// Those of one launch on the trial's shapes. Nothing if that is not known.
std::optional<double> Operations(const Trial& trial, const RunOptions& options) {
  v1::CompileKernelRequest request = trial.artifact.provenance().request();
  const client::BoundPlan& bound = trial.binding.bound();
  std::map<std::string, std::vector<int64_t>> shapes;
  for (int i = 0; i < bound.plan->tensors_size(); ++i) {
    shapes[bound.plan->tensors(i).name()] = bound.tensors[i].layout.sizes;
  }
  for (v1::Tensor& tensor : *request.mutable_tensors()) {
    tensor.mutable_shape()->Assign(shapes[tensor.name()].begin(), shapes[tensor.name()].end());
  }
  const std::optional<tools::Work> work = tools::ToolsFor(request).CountWork(request);
  if (!work) return std::nullopt;
  if (!work->masked) return work->operations;
  const absl::StatusOr<double> kept =
      KeptShare(request, {.inputs = options.inputs, .scalars = options.scalars});
  if (!kept.ok()) return std::nullopt;
  return *kept * work->operations;
}

absl::Status MeasureAndReport(const Trial& trial, const BenchOptions& options) {
  KCD_ASSIGN_OR_RETURN(const std::vector<double> times, Measure(trial));
  const double median = times[times.size() / 2];
  const uint64_t bytes = BytesMoved(trial);
  const std::optional<double> operations = Operations(trial, options.run);
  const std::string file = Printable(options.run.file);
  const std::string device = Printable(trial.binding.device().name);
  if (options.json) {
    nlohmann::ordered_json line = {
        {"file", file}, {"target", trial.artifact.target()}, {"seconds", median}, {"bytes", bytes}};
    if (operations) line["operations"] = *operations;
    fmt::print("{}\n", line.dump());
    return absl::OkStatus();
  }
  const bool brief = median < 1e-3;
  const double scale = brief ? 1e6 : 1e3;
  fmt::print("{} on {}: {:.2f} {} ({:.2f} to {:.2f}), {:.1f} GB/s{}\n", file, device,
             median * scale, brief ? "us" : "ms", times.front() * scale, times.back() * scale,
             static_cast<double>(bytes) / median / 1e9,
             operations ? fmt::format(", {:.1f} TFLOP/s", *operations / median / 1e12) : "");
  return absl::OkStatus();
}

}  // namespace

absl::Status Bench(const std::shared_ptr<client::Connection>& connection,
                   const BenchOptions& options) {
  return WithTrial(connection, options.run, "bench",
                   [&](const Trial& trial) { return MeasureAndReport(trial, options); });
}

}  // namespace kcd::cli
