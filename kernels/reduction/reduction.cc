#include "kernels/reduction/reduction.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>

#include "kernels/pointwise/source.h"
#include "kernels/reduction/source.h"

namespace kcd::reduction {
namespace {

using expr::NodeId;
using expr::Op;
using pointwise::Body;

// a / b as a * (1 / b), within 2 ulp. The scale keeps the reciprocal a normal number.
NodeId ByReciprocal(expr::Graph& graph, NodeId a, NodeId b) {
  const auto number = [&](double value) { return graph.Float(DType::kFloat32, value); };
  const NodeId size = graph.Apply(Op::kAbs, {b});
  const NodeId tiny = graph.Apply(Op::kLt, {size, number(0x1p-100)});
  const NodeId huge = graph.Apply(Op::kLt, {number(0x1p100), size});
  const NodeId scale = graph.Apply(
      Op::kSelect,
      {tiny, number(0x1p32), graph.Apply(Op::kSelect, {huge, number(0x1p-32), number(1)})});
  const NodeId inverse = graph.Apply(Op::kDiv, {number(1), graph.Apply(Op::kMul, {b, scale})});
  return graph.Apply(Op::kMul, {graph.Apply(Op::kMul, {a, inverse}), scale});
}

// Divides once a row, not once an element, wherever the quotient is about to be rounded to 16 bits.
void ShareDivisions(Body& body, std::span<const pointwise::Stream> streams) {
  const std::vector<bool> tolerant = body.TolerantNodes(streams);
  std::vector<bool> varies(body.graph.size());
  for (size_t i = 0; i < streams.size(); ++i) {
    if (!streams[i].written) varies[body.nodes[i]] = true;
  }
  std::map<NodeId, NodeId> replacements;
  for (const NodeId id : body.graph.Reachable(body.nodes)) {
    const expr::Node node = body.graph[id];
    for (const NodeId arg : node.args()) varies[id] = varies[id] || varies[arg];
    if (node.op == Op::kDiv && node.dtype == DType::kFloat32 && tolerant[id] && varies[id] &&
        !varies[node.arg[1]]) {
      replacements[id] = ByReciprocal(body.graph, node.arg[0], node.arg[1]);
    }
  }
  body.nodes = body.graph.Substitute(body.nodes, replacements);
}

}  // namespace

absl::Status PlanReduction(pointwise::Problem& problem, PlanBuilder& plan) {
  Body& body = problem.body;
  const ReductionSchedule s = ChooseSchedule(problem, plan);
  ShareDivisions(body, problem.streams);
  KCD_RETURN_IF_ERROR(
      plan.Require(s.blocks <= std::numeric_limits<int32_t>::max(),
                   "the result has {} rows, more than one launch can cover; split it",
                   {problem.CountOf(problem.kept)}));

  ParameterStruct params(plan, "Params");
  problem.captures.AddMembers(body.graph, body.Roots(), params);
  params.Int64("count", problem.CountOf(problem.reduced));
  const std::string source = WriteSource(body, s, params, plan);
  LaunchSpec launch{.module = plan.AddModule("reduction", source, {}, pointwise::CompileOptions()),
                    .block = {s.threads},
                    .shared_bytes = s.stash_steps * s.StashBytesPerStep(),
                    .parameters = {params.Recipe()}};
  if (s.cluster > 1) launch.cluster = {1, s.cluster};
  for (int pass = s.split ? 0 : body.Passes(); pass <= body.Passes(); ++pass) {
    const bool walks = !s.split || !body.RootsOfPass(pass, s.streams).empty();
    launch.symbol = Symbol(pass);
    launch.grid = {s.blocks, walks ? s.parts : 1};
    launch.may_start_early = s.split && pass > 0 && plan.target().sm >= kFirstWithClusters;
    plan.Launch(launch);
  }

  static const std::map<Form, std::string> kForms = {
      {Form::kRow, "row"}, {Form::kColumn, "column"}, {Form::kTiled, "tiled"}};
  const bool stashes = !s.stashed.empty();
  plan.Setting("form", kForms.at(s.form));
  plan.Setting("passes", std::to_string(body.Passes()));
  plan.Setting("row_is_in", s.resident ? "registers" : stashes ? "shared memory" : "memory");
  plan.Setting("threads_per_row", std::to_string(s.team));
  plan.Setting("blocks_per_row", s.split ? "split" : std::to_string(s.cluster));
  pointwise::AddSettings(s, plan);
  return absl::OkStatus();
}

}  // namespace kcd::reduction
