#include "kernels/program/program.h"

#include <algorithm>
#include <deque>
#include <map>
#include <vector>

#include "kernels/pointwise/outputs.h"
#include "kernels/program/grouping.h"
#include "kernels/program/reader.h"
#include "proto/support/kind.h"

namespace kcd::program {
namespace {

// Each kernel is a compile, and a reduction may be several of a plan's 1,024 steps.
constexpr size_t kMostKernels = 128;
constexpr size_t kMostStreams = size_t{2} * kMaxOperands;
// Frames share a kernel only while it has at most this many streams.
constexpr size_t kSharedStreams = 24;

// The frames of one launch, which have the same axes.
using Launch = std::vector<const Frame*>;

// The two halves of a rotary embedding, say, then read their input once.
std::vector<Launch> LaunchesOf(const Group& group) {
  const size_t most = std::min(kSharedStreams / std::max<size_t>(group.streams, 1),
                               pointwise::kMaxFolds / std::max<size_t>(group.work.folds.size(), 1));
  std::vector<Launch> launches;
  for (const Frame& frame : group.frames) {
    const auto alike = std::ranges::find_if(launches, [&](const Launch& launch) {
      return launch.size() < most && launch[0]->reduced == frame.reduced &&
             Same(launch[0]->sizes, frame.sizes);
    });
    (alike == launches.end() ? launches.emplace_back() : *alike).push_back(&frame);
  }
  return launches;
}

// Gives each buffer its place in the workspace, which is that of one no longer needed if it fits.
void PlaceBuffers(std::span<const Group> groups, Buffers& buffers, PlanBuilder& plan) {
  std::map<NodeId, const Group*> last_readers;
  for (const Group& group : groups) {
    for (const NodeId variable : group.reads) last_readers[variable] = &group;
  }
  const auto bytes = [](const PlanTensor& buffer) {
    return Product(buffer.sizes) * SizeOf(buffer.dtype);
  };
  std::vector<const PlanTensor*> spent;
  for (const Group& group : groups) {
    for (const Write& write : group.work.writes) {
      if (write.stored < 0) continue;
      PlanTensor& buffer = buffers.at(write.stored);
      const auto fits = std::ranges::find_if(
          spent, [&](const PlanTensor* other) { return Same(bytes(*other), bytes(buffer)); });
      if (fits == spent.end()) {
        buffer.byte_offset = plan.ReserveWorkspace(bytes(buffer));
      } else {
        buffer.byte_offset = (*fits)->byte_offset;
        spent.erase(fits);
      }
    }
    for (const NodeId variable : group.reads) {
      const PlanTensor& buffer = buffers.at(variable);
      if (buffer.in_workspace && last_readers[variable] == &group) spent.push_back(&buffer);
    }
  }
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
                       plan.Output(output.name, pointwise::NaturalType(output.value), output.shape,
                                   DenseStrides(output.shape, order), described));
  KCD_RETURN_IF_ERROR(pointwise::CheckOutput(output.value, tensor));
  return tensor;
}

}  // namespace

absl::Status PlanProgram(const v1::CompileKernelRequest& request, const Operands& operands,
                         PlanBuilder& plan,
                         const std::function<absl::Status(pointwise::Problem&)>& plan_kernel) {
  const std::vector<std::string> names = OutputNames(request);
  KCD_RETURN_IF_ERROR(At("program.outputs", pointwise::CheckOutputNames(names, operands)));
  Captures captures(plan);
  expr::Scope scope;
  for (const ScalarSpec& spec : operands.scalars) captures.Add(plan.Scalar(spec), scope);
  std::vector<PlanTensor> inputs;
  for (const TensorSpec& spec : operands.tensors) {
    if (std::ranges::count(names, spec.name) == 0) inputs.push_back(plan.Input(spec));
  }

  expr::Graph nodes;
  TensorGraph graph(nodes);
  KCD_ASSIGN_OR_RETURN(const Computation computation,
                       ReadProgram(request, inputs, scope.scalars, graph));
  captures.AddFaults(computation.faults);
  Buffers buffers;
  for (size_t i = 0; i < inputs.size(); ++i) buffers[computation.inputs[i]] = inputs[i];
  std::deque<PlanTensor> tensors;
  std::vector<Write> outputs;
  for (const Output& output : computation.outputs) {
    absl::StatusOr<PlanTensor> tensor = AddOutput(output, graph, operands, plan);
    KCD_RETURN_IF_ERROR(At("program.outputs", tensor.status()));
    outputs.push_back({output.value, output.shape, &tensors.emplace_back(*std::move(tensor))});
  }

  KCD_ASSIGN_OR_RETURN(const std::vector<Group> groups,
                       GroupWork(graph, outputs, captures, buffers));
  std::vector<std::pair<const Group*, Launch>> kernels;
  for (const Group& group : groups) {
    if (group.streams > kMostStreams) {
      return InvalidArgument(
          "program.code: one value takes {} views of tensors, past the limit of {}; split it",
          group.streams, kMostStreams);
    }
    for (Launch& launch : LaunchesOf(group)) kernels.emplace_back(&group, std::move(launch));
  }
  if (kernels.size() > kMostKernels) {
    return InvalidArgument("program.code: it needs {} kernels, past the limit of {}; split it",
                           kernels.size(), kMostKernels);
  }

  PlaceBuffers(groups, buffers, plan);
  plan.Setting("kernels", std::to_string(kernels.size()));
  for (size_t number = 0; number < kernels.size(); ++number) {
    const auto& [group, frames] = kernels[number];
    Lowering lowering(graph, buffers, group->work, captures);
    for (const Frame* frame : frames) {
      if (lowering.Add(*frame)) throw std::logic_error("a frame that was refined has a need");
    }
    if (kernels.size() > 1) plan.SetPrefix(fmt::format("k{}.", number + 1));
    KCD_RETURN_IF_ERROR(plan_kernel(lowering.Finish()));
  }
  return absl::OkStatus();
}

}  // namespace kcd::program
