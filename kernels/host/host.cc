#include "kernels/host/host.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "absl/strings/str_split.h"
#include "kernels/host/source.h"

namespace kcd::host {
namespace {

using pointwise::Body;

// Less work than this is not worth waking a thread for.
constexpr int kElementsOfBlock = 1 << 15;
// Fixed, because the order of a sum must not depend on the machine.
constexpr int kTasksWanted = 64;
// Each part of a run of columns joins the states of all the others.
constexpr int kLeastColumnSteps = 256;
// A shorter row, or fewer columns, would leave most of a vector idle.
constexpr int kLeastRow = 32;
constexpr int kLeastColumns = 8;

constexpr int kShortestRun = 64;
constexpr int kLongestRun = 512;
// A transposed input has a cache line in use for each element of a strip.
constexpr int kWidestStrip = 256;
// A run's buffers should stay in the first-level cache together.
constexpr size_t kBufferedElements = 4096;
constexpr size_t kMostVectorisedInstructions = 4096;

int ChooseRun(const Body& body) {
  size_t buffers = body.nodes.size() + body.folds.size();
  for (const expr::NodeId id : body.graph.Reachable(body.Roots())) {
    buffers += expr::IsLong(body.graph[id].op) ? 1 : 0;
  }
  return std::clamp(static_cast<int>(std::bit_floor(kBufferedElements / buffers)), kShortestRun,
                    kLongestRun);
}

HostSchedule ChooseSchedule(const pointwise::Problem& problem, PlanBuilder& plan) {
  const SymInt rows = problem.CountOf(problem.kept);
  const SymInt length = problem.CountOf(problem.reduced);
  HostSchedule s;
  pointwise::ScheduleBuilder builder(s, problem.sizes, problem.streams, rows == 0, plan);
  if (!problem.reduced.empty()) {
    s.by_row = problem.rows_are_adjacent
                   ? builder.Holds(length >= kLeastRow || rows < kLeastColumns)
                   : !builder.Holds(rows >= kLeastColumns);
  }
  builder.Merge(s.by_row ? problem.reduced : problem.kept);
  s.inner_rank = s.sizes.size();
  builder.Merge(s.by_row ? problem.kept : problem.reduced);
  builder.ChooseTiles(s.inner_rank);
  // Any strides would work. The guard gives another layout its own order of dimensions.
  for (const pointwise::Stream& stream : s.streams) {
    if (stream.tensor && !stream.written) builder.Holds(stream.strides[0] <= 1 || s.sizes[0] <= 1);
  }
  s.vectorised = problem.body.Instructions() <= kMostVectorisedInstructions;
  const int longest = s.tiled ? kWidestStrip : kLongestRun;
  const int run = std::min(ChooseRun(problem.body), longest);
  s.run =
      plan.Choose("run_width", {run, std::max(run / 2, kShortestRun), std::min(run * 2, longest)});
  const int elements_of_block =
      plan.Choose("block_elements", {kElementsOfBlock, kElementsOfBlock / 4, kElementsOfBlock * 4});

  s.inner_count = s.by_row ? length : rows;
  const SymInt runs = s.tiled ? CeilDiv(s.sizes[0], s.run) *
                                    Product(std::span(s.sizes).subspan(1, s.inner_rank - 1))
                              : CeilDiv(s.inner_count, s.run);
  s.groups = s.by_row ? rows : runs;
  s.row_steps = s.by_row ? runs : length;

  const SymInt elements_of_group = s.by_row ? length : length * Min(rows, s.run);
  SymInt most_parts = elements_of_group / elements_of_block;
  if (!s.by_row) most_parts = Min(most_parts, length / kLeastColumnSteps);
  s.parts = Max(Min(kTasksWanted / s.groups, most_parts), 1);
  s.tasks_per_block = Max(elements_of_block / Max(elements_of_group, 1), 1);
  return s;
}

std::vector<std::string> OptionsFor(Cpu cpu, bool vectorised) {
  std::string options =
      // None of these changes a result.
      "-std=c++20 -fno-math-errno -fno-trapping-math -ffp-contract=off -fno-strict-aliasing "
      "-fno-exceptions -fno-asynchronous-unwind-tables -fno-stack-protector -w -pipe "
      "-shared -fPIC -fvisibility=hidden -nostdlib -s ";
  options += vectorised ? "-O2 -ftree-vectorize " : "-O1 ";
  constexpr std::array kLevels = {"-march=x86-64", "-march=x86-64-v2", "-march=x86-64-v3",
                                  "-march=x86-64-v4 -mprefer-vector-width=512", "-march=armv8-a"};
  options += kLevels[static_cast<int>(cpu) - 1];
  // The references to libmvec are weak, so the linker would leave it out.
  if (cpu != Cpu::kAarch64) options += " -Wl,--no-as-needed -lmvec";
  return absl::StrSplit(options + " -lm -lc -lgcc", ' ');
}

}  // namespace

absl::Status PlanForHost(const pointwise::Problem& problem, PlanBuilder& plan) {
  const Body& body = problem.body;
  const HostSchedule s = ChooseSchedule(problem, plan);
  const SymInt tasks = s.groups * s.parts;
  KCD_RETURN_IF_ERROR(
      plan.Require(CeilDiv(tasks, s.tasks_per_block) <= std::numeric_limits<int32_t>::max(),
                   "the inputs have {} elements, more than one launch can cover; split them",
                   {Product(problem.sizes)}));

  ParameterStruct params(plan, "Params");
  problem.captures.AddMembers(body.graph, body.Roots(), params);
  params.Int64("count", problem.CountOf(problem.reduced));
  const uint32_t module = plan.AddModule("host", WriteSource(body, s, params, plan), {},
                                         OptionsFor(plan.target().cpu, s.vectorised));
  const auto launch = [&](int pass, SymInt count) {
    plan.Launch({.module = module,
                 .symbol = std::string(kSymbol),
                 .grid = {CeilDiv(count, s.tasks_per_block)},
                 .block = {1},
                 .parameters = {params.Recipe(), LaunchParameter(pass, count, plan).Recipe()}});
  };
  for (int pass = 0; pass < body.Passes(); ++pass) launch(pass, Select(s.parts > 1, tasks, 0));
  launch(body.Passes(), body.RootsOfPass(body.Passes(), s.streams).empty() ? s.groups : tasks);

  if (!problem.reduced.empty()) plan.Setting("form", s.by_row ? "row" : "column");
  plan.Setting("dimensions", std::to_string(s.sizes.size()));
  plan.Setting("walk", s.tiled ? "strips" : "flat");
  plan.Setting("run_width", std::to_string(s.run));
  plan.Setting("vectorised", s.vectorised ? "yes" : "no");
  return absl::OkStatus();
}

}  // namespace kcd::host
