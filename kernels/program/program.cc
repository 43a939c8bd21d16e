#include "kernels/program/program.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "kernels/fused/outputs.h"
#include "kernels/program/grouping.h"
#include "kernels/program/reader.h"
#include "proto/support/kind.h"

namespace kcd::program {
namespace {

// Before those that share a launch are counted as one.
constexpr size_t kMostKernels = 512;
constexpr int kMostSteps = 1024;
constexpr size_t kMostStreams = 256;

SymInt BytesOf(const PlanTensor& buffer) {
  SymInt count = Product(buffer.sizes);
  for (int dim = 0; buffer.has_padded_rows && dim < buffer.rank(); ++dim) {
    count = Max(count, buffer.sizes[dim] * buffer.strides[dim]);
  }
  return count * SizeOf(buffer.dtype);
}

std::vector<NodeId> StoredBy(const Work& work) {
  std::vector<NodeId> stored;
  for (const Write& write : work.writes) {
    if (write.stored >= 0 && write.is_kept) stored.push_back(write.stored);
  }
  for (const auto& [product, is_kept] : work.products) {
    if (is_kept) stored.push_back(product);
  }
  return stored;
}

// Gives each buffer its place in the workspace, which is that of one no longer needed if it fits.
void PlaceBuffers(std::span<const Group> groups, Buffers& buffers, PlanBuilder& plan) {
  std::map<NodeId, int> last_levels;
  for (const Group& group : groups) {
    for (const NodeId variable : group.reads) last_levels[variable] = group.level;
  }
  std::vector<NodeId> holders;
  for (const Group& group : groups) {
    for (const NodeId stored : StoredBy(group.work)) {
      PlanTensor& buffer = buffers.at(stored);
      if (!buffer.in_workspace) continue;
      const auto spent = std::ranges::find_if(holders, [&](NodeId other) {
        return last_levels[other] < group.level &&
               Same(BytesOf(buffers.at(other)), BytesOf(buffer));
      });
      if (spent == holders.end()) {
        buffer.byte_offset = plan.ReserveWorkspace(BytesOf(buffer));
        holders.push_back(stored);
      } else {
        buffer.byte_offset = buffers.at(std::exchange(*spent, stored)).byte_offset;
      }
    }
  }
}

// Leaves a frame one reduced axis, of `count` steps.
void CountParts(Frame& frame, SymInt count) {
  const auto first =
      static_cast<int>(std::ranges::find(frame.reduced, true) - frame.reduced.begin());
  for (int axis = static_cast<int>(frame.sizes.size()) - 1; axis > first; --axis) {
    if (frame.reduced[axis]) frame = frame.Part(axis, 0, 1);
  }
  frame.sizes[first] = count;
}

absl::Status PlanKernels(std::span<Group> groups, TensorGraph& graph, Buffers& buffers,
                         const Captures& captures, PlanBuilder& plan, KernelPlanner& planner) {
  size_t count = 0;
  for (const Group& group : groups) {
    if (group.streams > kMostStreams) {
      return InvalidArgument(
          "program.code: one value takes {} views of tensors, past the limit of {}; split it",
          group.streams, kMostStreams);
    }
    count += LaunchesOf(group).size();
  }
  if (count > kMostKernels) {
    return InvalidArgument("program.code: it needs {} kernels, past the limit of {}; split it",
                           count, kMostKernels);
  }
  PlaceBuffers(groups, buffers, plan);

  std::map<NodeId, Parts> parts;
  int number = 0;
  int launched = 0;
  for (int level = 0; Group& group : groups) {
    if (std::exchange(level, group.level) != group.level) launched += planner.Launch();
    Work& work = group.work;
    if (group.adds_parts) {
      for (const NodeId fold : work.folds) work.parts[fold] = parts.at(fold);
      CountParts(group.frames[0], parts.at(work.folds[0]).count);
    }
    for (const Write& write : work.writes) {
      const Definition* definition = write.stored < 0 ? nullptr : graph.DefinitionOf(write.stored);
      if (!write.is_kept || !definition || !definition->As<Scattered>()) continue;
      plan.Fill(plan.AddressOf(*write.destination), BytesOf(*write.destination) / 4, 0);
    }
    for (const Launch& frames : LaunchesOf(group)) {
      Lowering lowering(graph, buffers, work, captures);
      for (const Frame* frame : frames) {
        if (lowering.Add(*frame)) throw std::logic_error("a frame that was refined has a need");
      }
      if (count > 1) plan.SetPrefix(fmt::format("k{}.", ++number));
      fused::Problem& problem = lowering.Finish();
      KCD_RETURN_IF_ERROR(planner.Add(problem, !problem.Reduced().empty()));
      for (size_t i = 0; i < work.column_sums.size(); ++i) {
        parts[work.column_sums[i]] = {problem.parts, problem.part_offsets[i]};
      }
    }
  }
  plan.SetPrefix("");
  plan.Setting("kernels", std::to_string(launched + planner.Launch()));
  if (plan.StepCount() <= kMostSteps) return absl::OkStatus();
  return InvalidArgument("program.code: it needs {} launches, past the limit of {}; split it",
                         plan.StepCount(), kMostSteps);
}

absl::StatusOr<PlanTensor> AddOutput(const Output& output, TensorGraph& graph,
                                     const Operands& operands, PlanBuilder& plan) {
  if (output.shape.size() > kMaxRank) {
    return InvalidArgument("`{}` has {} dimensions, past the limit of {}; reshape it", output.name,
                           output.shape.size(), kMaxRank);
  }
  const std::vector<int> order = graph.OrderOf({&graph, output.value.node, output.shape});
  const TensorSpec* described = operands.FindTensor(output.name);
  // A client that asks for another variant describes an output as the old variant would size it,
  // which is wrong once that variant's guards fail. So other sizes give only a dtype and an order.
  TensorSpec resized;
  if (described && described->shape.size() == output.shape.size() &&
      described->shape != Examples(output.shape)) {
    resized = *described;
    resized.shape = Examples(output.shape);
    resized.strides = Examples(DenseStrides(output.shape, StrideOrder(described->strides)));
    described = &resized;
  }
  KCD_ASSIGN_OR_RETURN(PlanTensor tensor,
                       plan.Output(output.name, fused::NaturalType(output.value), output.shape,
                                   DenseStrides(output.shape, order), described));
  KCD_RETURN_IF_ERROR(fused::CheckOutput(output.value, tensor));
  return tensor;
}

}  // namespace

absl::Status PlanProgram(const v1::CompileKernelRequest& request, const Operands& operands,
                         PlanBuilder& plan, KernelPlanner& planner) {
  const std::vector<std::string> names = OutputNames(request);
  KCD_RETURN_IF_ERROR(At("program.outputs", fused::CheckOutputNames(names, operands)));
  Captures captures(plan);
  expr::Scope scope;
  for (const ScalarSpec& spec : operands.scalars) captures.Add(plan.Scalar(spec), scope);
  std::vector<PlanTensor> inputs;
  for (const TensorSpec& spec : operands.tensors) {
    if (std::ranges::count(names, spec.name) == 0) inputs.push_back(plan.Input(spec));
  }

  expr::Graph nodes;
  const Abilities abilities = planner.abilities();
  TensorGraph graph(nodes, request.program().deterministic() && !abilities.scatters_in_order,
                    abilities.multiplies);
  KCD_ASSIGN_OR_RETURN(const Computation computation,
                       ReadProgram(request, inputs, scope.scalars, graph));
  captures.AddFaults(computation.faults);
  Buffers buffers;
  for (size_t i = 0; i < inputs.size(); ++i) buffers[computation.inputs[i]] = inputs[i];
  for (const auto& [node, input] : graph.known()) buffers.try_emplace(node, buffers.at(input));
  std::deque<PlanTensor> tensors;
  std::vector<Write> outputs;
  for (const Output& output : computation.outputs) {
    absl::StatusOr<PlanTensor> tensor = AddOutput(output, graph, operands, plan);
    KCD_RETURN_IF_ERROR(At("program.outputs", tensor.status()));
    outputs.push_back({output.value, output.shape, &tensors.emplace_back(*std::move(tensor))});
  }

  KCD_ASSIGN_OR_RETURN(std::vector<Group> groups,
                       GroupWork(graph, outputs, captures, abilities, buffers, plan));
  return PlanKernels(groups, graph, buffers, captures, plan, planner);
}

}  // namespace kcd::program
