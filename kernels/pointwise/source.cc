#include "kernels/pointwise/source.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>

namespace kcd::pointwise {
namespace {

using expr::NodeId;
using expr::Op;

constexpr std::string_view kTemplate = R"({includes}#include "kernels/pointwise/{header}.cuh"

namespace kcd::pointwise {{

{params}
using Walk = {walk};

extern "C" __global__ void __launch_bounds__({threads}) {symbol}(const __grid_constant__ Params params) {{
  const Walk walk(params);
{before}#pragma unroll
  for (int slot = 0; slot < Walk::kSlots; ++slot) {{
#pragma unroll
    for (int lane = 0; lane < Walk::kWidth; ++lane) {{
{element}    }}
  }}
{after}}}

}}  // namespace kcd::pointwise
)";

constexpr std::string_view kElementIndent = "      ";

// Whether contiguous.cuh can do the work.
bool IsContiguous(const Schedule& schedule) {
  return schedule.sizes.size() == 1 && schedule.slots == 1 &&
         std::ranges::all_of(schedule.streams, [&](const Stream& stream) {
           return stream.access == Access::kVector &&
                  schedule.width * ElementBytes(stream) == kVectorBytes;
         });
}

std::string WalkType(const Schedule& schedule) {
  const std::string_view index = IndexType(schedule);
  if (IsContiguous(schedule)) {
    return fmt::format("ContiguousWalk<{}, {}, {}>", index, schedule.width, kThreads);
  }
  const std::string shape = fmt::format("{}, {}, {}", index, schedule.sizes.size(), schedule.width);
  return schedule.tiled ? fmt::format("TileWalk<{}>", shape)
                        : fmt::format("FlatWalk<{}, {}>", shape, schedule.slots);
}

// The lines that move the operands.
struct Traffic {
  // These come first, to be in flight while the rest is staged.
  std::string loads;
  std::string staging;
  std::string outputs;
  std::string stores;

  void AddVector(const Stream& stream, std::string_view name, std::string_view value_type) {
    const std::string_view type = expr::CType(stream.tensor->dtype);
    if (stream.written) {
      outputs += fmt::format("  VectorOutput<Walk, {}, {}> {};\n", type, value_type, name);
      stores += fmt::format("  {0}.Store(walk, params.{0});\n", name);
    } else {
      loads += fmt::format("  VectorInput<Walk, {0}> {1}(walk, params.{1});\n", type, name);
      staging += fmt::format("  {0}.LoadRaggedEnd(walk, params.{0});\n", name);
    }
  }

  void AddStrided(const Stream& stream, std::string_view name, std::string_view value_type) {
    const std::string_view type = expr::CType(stream.tensor->dtype);
    const std::string_view access = AccessName(stream.access);
    const std::string memory = fmt::format("params.{0}, params.{0}_strides", name);
    if (stream.written) {
      outputs += fmt::format("  Output<Walk, {}, {}, {}> {};\n", type, value_type, access, name);
      stores += fmt::format("  {}.Store(walk, {});\n", name, memory);
    } else if (stream.transposed) {
      staging += fmt::format(
          "  __shared__ Tile<{0}> {1}_tile;\n"
          "  const TransposedInput<Walk, {0}, {2}> {1}(Walk::Crosswise(params), {3}, {1}_tile);\n",
          type, name, access, memory);
    } else {
      loads +=
          fmt::format("  const Input<Walk, {}, {}> {}(walk, {});\n", type, access, name, memory);
    }
  }
};

}  // namespace

std::string_view AccessName(Access access) {
  static const std::map<Access, std::string_view> kNames = {{Access::kVector, "kVector"},
                                                            {Access::kUnaligned, "kUnaligned"},
                                                            {Access::kBroadcast, "kBroadcast"},
                                                            {Access::kStrided, "kStrided"}};
  return kNames.at(access);
}

std::string_view IndexType(const Schedule& schedule) {
  return schedule.small ? "uint32" : "uint64";
}

void AddIndices(const Schedule& schedule, const std::string& name, std::span<const SymInt> values,
                ParameterStruct& params) {
  params.Array(IndexType(schedule), name, schedule.small ? 4 : 8, values);
}

// For n < 2^31, n / d is (umulhi(n, multiplier) + n) >> shift.
void AddWalk(const Schedule& schedule, ParameterStruct& params) {
  AddIndices(schedule, "sizes", schedule.sizes, params);
  const auto steps = std::span(schedule.steps).first(schedule.steps.size() - 1);
  AddIndices(schedule, "steps", steps, params);
  if (!schedule.small) return;
  std::vector<SymInt> multipliers;
  std::vector<SymInt> shifts;
  for (const SymInt step : steps) {
    // Values are worked out before guards are checked, so this must not overflow for any step.
    const SymInt divisor = Min(Max(step, 1), std::numeric_limits<int32_t>::max());
    shifts.push_back(BitWidth(divisor - 1));
    multipliers.push_back((PowerOfTwo(shifts.back()) - divisor) * (int64_t{1} << 32) / divisor + 1);
  }
  params.Array("uint32", "multipliers", 4, multipliers);
  params.Array("uint32", "shifts", 4, shifts);
}

void AddStreams(const Schedule& schedule, ParameterStruct& params, PlanBuilder& plan) {
  for (size_t i = 0; i < schedule.streams.size(); ++i) {
    const Stream& stream = schedule.streams[i];
    AddIndices(schedule, fmt::format("t{}_strides", i), stream.strides, params);
    if (stream.tensor == nullptr) continue;
    params.Pointer(
        fmt::format("{}{}*", stream.written ? "" : "const ", expr::CType(stream.tensor->dtype)),
        fmt::format("t{}", i), plan.AddressOf(*stream.tensor));
  }
}

std::vector<std::string> CompileOptions() { return {"--fmad=false"}; }

expr::Emitter MakeEmitter(const Body& body, const Schedule& schedule) {
  const auto approximate = [&body, tolerant = body.TolerantNodes(schedule.streams)](NodeId id) {
    return body.graph[id].op == Op::kSigmoid && tolerant[id];
  };
  return expr::Emitter(body.graph, {.captures = "params",
                                    .approximate = approximate,
                                    .outline = body.Instructions() > kMostInstructions,
                                    .in_pieces = body.NeedsPieces()});
}

std::string WriteSource(const Body& body, const Schedule& schedule, ParameterStruct& params,
                        PlanBuilder& plan) {
  const expr::Graph& graph = body.graph;
  expr::Emitter emitter = MakeEmitter(body, schedule);
  AddWalk(schedule, params);
  AddStreams(schedule, params, plan);

  const bool contiguous = IsContiguous(schedule);
  Traffic traffic;
  for (size_t i = 0; i < schedule.streams.size(); ++i) {
    const Stream& stream = schedule.streams[i];
    const std::string name = fmt::format("t{}", i);
    const std::string_view value_type = expr::CType(graph[body.nodes[i]].dtype);
    if (stream.tensor == nullptr) {
      emitter.Bind(body.nodes[i], fmt::format("{}(Coordinate(walk, params.{}_strides, slot, lane))",
                                              value_type, name));
      continue;
    }
    if (!stream.written) emitter.Bind(body.nodes[i], name + "(slot, lane)");
    if (contiguous) {
      traffic.AddVector(stream, name, value_type);
    } else {
      traffic.AddStrided(stream, name, value_type);
    }
  }
  if (schedule.tiled) traffic.staging += "  __syncthreads();\n";

  std::string before =
      traffic.loads + traffic.staging + traffic.outputs + emitter.EmitUniform(body.Roots());
  std::string after = traffic.stores;

  std::string element = emitter.Emit(body.Roots(), kElementIndent);
  for (size_t i = 0; i < schedule.streams.size(); ++i) {
    if (!schedule.streams[i].written) continue;
    element += fmt::format("{}t{}.values[slot][lane] = {};\n", kElementIndent, i,
                           emitter.Ref(body.nodes[i]));
  }
  if (!graph.IsZero(body.faults)) {
    params.Pointer("uint32*", "fault_word", plan.FaultWord());
    before += "  int32 faults = 0;\n";
    element += fmt::format("{}if (lane < walk.length[slot]) faults |= {};\n", kElementIndent,
                           emitter.Ref(body.faults));
    after += "  if (faults != 0) *params.fault_word = __ffs(faults);\n";
  }

  return fmt::format(kTemplate, fmt::arg("includes", expr::Includes(graph)),
                     fmt::arg("params", params.Declaration()), fmt::arg("walk", WalkType(schedule)),
                     fmt::arg("header", contiguous ? "contiguous" : "pointwise"),
                     fmt::arg("threads", kThreads), fmt::arg("symbol", kSymbol),
                     fmt::arg("before", before), fmt::arg("element", element),
                     fmt::arg("after", after));
}

}  // namespace kcd::pointwise
