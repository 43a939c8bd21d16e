#include "kernels/host/schedule.h"

#include <algorithm>
#include <bit>
#include <set>

namespace kcd::host {
namespace {

using expr::NodeId;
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
// Short rows go through each pass together, so that the work between passes fills a vector. They
// too should stay in the first-level cache.
constexpr int kMostRows = 16;
constexpr int kRunsOfRows = 4;
static_assert(kRunsOfRows >= kTransposedGrowth);
// Kept values lie on the stack.
constexpr int kKeptBytes = 128 << 10;
constexpr size_t kMostKept = 4;
// Elements that lie up to this far apart are loaded as vectors, and then picked out.
constexpr int kLongestKnownStride = 4;

int ChooseRun(const Body& body, PlanBuilder& plan) {
  size_t buffers = body.streams.size() + body.folds.size();
  for (const NodeId id : body.graph.Reachable(body.Roots())) {
    buffers += expr::IsLong(body.graph[id].op) ? 1 : 0;
  }
  const int run = std::clamp(static_cast<int>(std::bit_floor(kBufferedElements / buffers)),
                             kShortestRun, kLongestRun);
  return plan.Choose("run_width",
                     {run, std::max(run / 2, kShortestRun), std::min(run * 2, kLongestRun)});
}

// A loop takes as many elements as fill a vector with its narrowest ones.
int LanesOf(const Body& body) {
  constexpr int kWidestVector = 64;
  int narrowest = 4;
  for (const Stream& stream : body.streams) {
    if (stream.tensor) narrowest = std::min(narrowest, stream.ElementBytes());
  }
  return kWidestVector / narrowest;
}

// Makes each shift that varies along a line the whole of its offset, by adding a coordinate to it.
// An input that has one is then a look-up.
void CompleteShifts(fused::Problem& problem, DType dtype, fused::ScheduleBuilder& builder) {
  Body& body = problem.body;
  for (size_t i = 0; i < body.streams.size(); ++i) {
    Stream& stream = body.streams[i];
    if (stream.shift < 0) continue;
    if (!builder.ShiftVaries(stream)) {
      if (stream.IsInput()) continue;
      if (builder.Holds(stream.strides[0] == 1)) {
        stream.strides[0] = 1;
        stream.access = Access::kUnaligned;
        continue;
      }
    }
    const Stream coordinate{.node = body.NewVariable(dtype), .strides = stream.strides};
    std::ranges::fill(stream.strides, 0);
    stream.shift =
        body.graph.Apply(expr::Op::kAdd, {coordinate.node, body.graph.Cast(dtype, stream.shift)});
    if (!stream.IsInput()) {
      body.streams.push_back(coordinate);
      continue;
    }
    const Stream input = std::exchange(stream, coordinate);
    const NodeId address = problem.captures.Address(body.graph, *input.tensor);
    body.Substitute({{input.node, body.graph.Apply(expr::Op::kLoad, {address, input.shift})}});
  }
}

// Also makes a short stride along dimension 0 a constant.
Access ChooseAccess(Stream& stream, const HostSchedule& s, fused::ScheduleBuilder& builder) {
  if (stream.Scatters()) return stream.access;
  if (s.by_row && (stream.per_row || stream.role == Stream::Role::kRowOutput)) {
    SymInt& across = stream.strides[s.inner_rank];
    if (builder.Holds(across == 1 || s.sizes[s.inner_rank] <= 1)) across = 1;
    return Access::kBroadcast;
  }
  SymInt& stride = stream.strides[0];
  const bool is_one_line = s.lines.Is(1);
  if (stream.IsInput() && builder.Holds(stride == 0 && s.sizes[0] > 1)) {
    stride = 0;
    return is_one_line ? Access::kBroadcast : Access::kStrided;
  }
  if (!stream.tensor) return is_one_line ? Access::kUnaligned : Access::kStrided;
  for (int known = 1; known <= kLongestKnownStride && !stream.transposed; ++known) {
    if (!builder.Holds(stride == known || s.sizes[0] <= 1)) continue;
    stride = known;
    if (known != std::ssize(stream.interleaved)) return Access::kStrided;
    if (is_one_line) return Access::kUnaligned;
    const bool lines_adjoin =
        !s.tiled && stream.shift < 0 && builder.Holds(stream.strides[1] == s.sizes[0] * known);
    return lines_adjoin ? Access::kUnaligned : Access::kStrided;
  }
  return Access::kStrided;
}

// The last costly nodes that a pass shares with an earlier one.
std::vector<NodeId> WorthKeeping(const Body& body) {
  const expr::Graph& graph = body.graph;
  std::vector<bool> costly = body.Varying([](const Stream& stream) { return !stream.per_row; });
  for (NodeId id = 0; id < graph.size(); ++id) {
    costly[id] = costly[id] &&
                 (expr::IsLong(graph[id].op) || graph[id].op == expr::Op::kLoad ||
                  std::ranges::any_of(graph[id].args(), [&](NodeId arg) { return costly[arg]; }));
  }
  std::set<NodeId> earlier;
  std::set<NodeId> kept;
  for (int pass = 0; pass <= body.Passes(); ++pass) {
    std::set<NodeId> own;
    for (std::vector<NodeId> pending = body.RootsOfPass(pass); !pending.empty();) {
      const NodeId id = pending.back();
      pending.pop_back();
      if (!costly[id] || kept.contains(id) || !own.insert(id).second) continue;
      if (earlier.contains(id) && kept.size() < kMostKept) {
        kept.insert(id);
      } else {
        pending.insert(pending.end(), graph[id].args().begin(), graph[id].args().end());
      }
    }
    earlier.merge(own);
  }
  return {kept.begin(), kept.end()};
}

void ChooseKept(const Body& body, HostSchedule& s, fused::ScheduleBuilder& builder) {
  std::vector<NodeId> kept = WorthKeeping(body);
  if (kept.empty()) return;
  int bytes = 0;
  for (const NodeId id : kept) bytes += SizeOf(body.graph[id].dtype);
  s.kept_elements = kKeptBytes / bytes;
  if (!builder.Holds(s.parts == 1 && s.rows * s.row_steps * s.pitch <= s.kept_elements)) return;
  s.parts = 1;
  s.kept = std::move(kept);
}

}  // namespace

HostSchedule ChooseSchedule(fused::Problem& problem, PlanBuilder& plan) {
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
  CompleteShifts(problem, s.IndexType(), builder);
  if (!reduced.empty()) {
    builder.FindInputsOfRows(s.by_row ? 0 : s.inner_rank, s.by_row ? s.inner_rank : s.sizes.size());
  }
  if (!body.HasScans()) builder.ChooseTiles(1, s.inner_rank, /*of_outputs=*/false);
  s.vectorised = body.Instructions() <= kMostVectorisedInstructions;
  if (s.vectorised && plan.target().cpu == Cpu::kX86V4) s.masked_lanes = LanesOf(body);
  s.width = s.run = ChooseRun(body, plan);
  s.step_elements = kRunsOfRows * s.run;
  if (s.tiled) {
    s.run *= kTransposedGrowth;
    s.width = s.run / kTransposedLines;
    s.lines = kTransposedLines;
  } else if (s.inner_rank > 1 && builder.Holds(s.sizes[0] <= kShortestRun / 2)) {
    s.lines = s.run / Max(s.sizes[0], 1);
  }
  builder.FindInterleaved();
  for (Stream& stream : body.streams) stream.access = ChooseAccess(stream, s, builder);

  s.pieces = s.sizes;
  s.pieces[0] = CeilDiv(s.sizes[0], s.width);
  if (s.inner_rank > 1) s.pieces[1] = CeilDiv(s.sizes[1], s.lines);
  const SymInt runs = Product(std::span(s.pieces).first(s.inner_rank));
  const SymInt lines = s.lines.Is(1) ? 1 : Min(s.sizes[1], s.lines);
  s.pitch = CeilDiv(Min(s.sizes[0], s.width) * lines, kWholeRun) * kWholeRun;
  s.rows = s.most_rows = s.by_row ? kMostRows : s.run;
  if (s.by_row) {
    s.rows = Max(Min(s.step_elements / Max(runs * s.pitch, 1), kMostRows), 1);
    s.pieces[s.inner_rank] = CeilDiv(s.sizes[s.inner_rank], s.rows);
  }
  const SymInt others = Product(std::span(s.pieces).subspan(s.inner_rank));
  s.groups = s.by_row ? others : runs;
  s.row_steps = s.by_row ? runs : others;

  const int elements_of_block =
      plan.Choose("block_elements", {kElementsOfBlock, kElementsOfBlock / 4, kElementsOfBlock * 4});
  const SymInt elements_of_group = length * CeilDiv(rows, s.groups);
  SymInt most_parts = elements_of_group / elements_of_block;
  if (!s.by_row) most_parts = Min(most_parts, length / kLeastColumnSteps);
  // One thread makes all of a scatter's additions, in order.
  const bool scatters = std::ranges::any_of(body.streams, &Stream::Scatters);
  s.parts = scatters || body.HasScans() ? 1 : Max(Min(kTasksWanted / s.groups, most_parts), 1);
  s.tasks_per_block = Max(scatters ? s.groups : elements_of_block / Max(elements_of_group, 1), 1);
  if (s.by_row && s.vectorised) ChooseKept(body, s, builder);
  return s;
}

}  // namespace kcd::host
