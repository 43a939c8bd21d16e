#include "kernels/host/schedule.h"

#include <algorithm>
#include <bit>

namespace kcd::host {
namespace {

using fused::Access;
using fused::Body;
using fused::Stream;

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
// A transposed input gives a whole cache line of floats to each place of dimension 0, and its runs
// are longer so that other operands' lines are not too short.
constexpr int kTransposedLines = 16;
constexpr int kTransposedGrowth = 4;
// A run's buffers should stay in the first-level cache together.
constexpr size_t kBufferedElements = 4096;
constexpr size_t kMostVectorisedInstructions = 4096;

int ChooseRun(const Body& body, PlanBuilder& plan) {
  size_t buffers = body.streams.size() + body.folds.size();
  for (const expr::NodeId id : body.graph.Reachable(body.Roots())) {
    buffers += expr::IsLong(body.graph[id].op) ? 1 : 0;
  }
  const int run = std::clamp(static_cast<int>(std::bit_floor(kBufferedElements / buffers)),
                             kShortestRun, kLongestRun);
  return plan.Choose("run_width",
                     {run, std::max(run / 2, kShortestRun), std::min(run * 2, kLongestRun)});
}

// Makes each shift the whole of its offset, by adding a coordinate to it. An input that has one is
// then a look-up.
void CompleteShifts(fused::Problem& problem) {
  Body& body = problem.body;
  for (size_t i = 0; i < body.streams.size(); ++i) {
    if (body.streams[i].shift < 0) continue;
    const Stream coordinate{.node = body.NewVariable(DType::kInt64),
                            .strides = body.streams[i].strides};
    Stream& stream = body.streams[i];
    std::ranges::fill(stream.strides, 0);
    stream.shift = body.graph.Apply(
        expr::Op::kAdd, {coordinate.node, body.graph.Cast(DType::kInt64, stream.shift)});
    if (!stream.IsInput()) {
      body.streams.push_back(coordinate);
      continue;
    }
    const Stream input = std::exchange(stream, coordinate);
    const expr::NodeId address = problem.captures.Address(body.graph, *input.tensor);
    body.Substitute({{input.node, body.graph.Apply(expr::Op::kLoad, {address, input.shift})}});
  }
}

Access ChooseAccess(const Stream& stream, const HostSchedule& s, fused::ScheduleBuilder& builder) {
  if (!stream.tensor || stream.Scatters()) return Access::kStrided;
  if (s.by_row && (stream.per_row || stream.role == Stream::Role::kRowOutput))
    return Access::kBroadcast;
  if (s.tiled) return Access::kStrided;
  const SymBool continues = s.lines.Is(1) ? true : stream.strides[1] == s.sizes[0];
  if (builder.Holds((stream.strides[0] == 1 || s.sizes[0] <= 1) && continues))
    return Access::kUnaligned;
  const bool is_constant =
      stream.IsInput() && s.lines.Is(1) && builder.Holds(stream.strides[0] == 0);
  return is_constant ? Access::kBroadcast : Access::kStrided;
}

}  // namespace

HostSchedule ChooseSchedule(fused::Problem& problem, PlanBuilder& plan) {
  CompleteShifts(problem);
  Body& body = problem.body;
  const std::vector<int> kept = problem.Kept();
  const std::vector<int> reduced = problem.Reduced();
  const SymInt rows = problem.CountOf(kept);
  const SymInt length = problem.CountOf(reduced);
  HostSchedule s;
  fused::ScheduleBuilder builder(s, problem, plan);
  if (!reduced.empty()) {
    s.by_row = problem.RowsAreAdjacent()
                   ? builder.Holds(length >= kLeastRow || rows < kLeastColumns)
                   : !builder.Holds(rows >= kLeastColumns);
  }
  builder.Merge(s.by_row ? reduced : kept);
  s.inner_rank = s.sizes.size();
  builder.Merge(s.by_row ? kept : reduced);
  if (!reduced.empty()) {
    builder.FindInputsOfRows(s.by_row ? 0 : s.inner_rank, s.by_row ? s.inner_rank : s.sizes.size());
  }
  if (!body.HasScans()) builder.ChooseTiles(1, s.inner_rank, /*of_outputs=*/false);
  s.vectorised = body.Instructions() <= kMostVectorisedInstructions;
  s.width = s.run = ChooseRun(body, plan);
  if (s.tiled) {
    s.run *= kTransposedGrowth;
    s.width = s.run / kTransposedLines;
    s.lines = kTransposedLines;
  } else if (s.inner_rank > 1 && builder.Holds(s.sizes[0] <= kShortestRun / 2)) {
    s.lines = s.run / Max(s.sizes[0], 1);
  }
  s.runs.assign(s.sizes.begin(), s.sizes.begin() + static_cast<int>(s.inner_rank));
  s.runs[0] = CeilDiv(s.sizes[0], s.width);
  if (s.inner_rank > 1) s.runs[1] = CeilDiv(s.sizes[1], s.lines);
  for (Stream& stream : body.streams) {
    stream.access = ChooseAccess(stream, s, builder);
    // The copy to or from its buffer is then vectorised.
    if (stream.access == Access::kStrided && stream.tensor && builder.Holds(stream.strides[0] == 1))
      stream.strides[0] = 1;
  }
  s.groups = s.by_row ? rows : Product(s.runs);
  s.row_steps = s.by_row ? Product(s.runs) : length;

  const int elements_of_block =
      plan.Choose("block_elements", {kElementsOfBlock, kElementsOfBlock / 4, kElementsOfBlock * 4});
  const SymInt elements_of_group = s.by_row ? length : length * CeilDiv(rows, s.groups);
  SymInt most_parts = elements_of_group / elements_of_block;
  if (!s.by_row) most_parts = Min(most_parts, length / kLeastColumnSteps);
  // One thread makes all of a scatter's additions, in order.
  const bool scatters = std::ranges::any_of(body.streams, &Stream::Scatters);
  s.parts = scatters || body.HasScans() ? 1 : Max(Min(kTasksWanted / s.groups, most_parts), 1);
  s.tasks_per_block = Max(scatters ? s.groups : elements_of_block / Max(elements_of_group, 1), 1);
  return s;
}

}  // namespace kcd::host
