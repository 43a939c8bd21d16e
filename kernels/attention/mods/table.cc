#include "kernels/attention/mods/table.h"

#include <algorithm>
#include <limits>

#include "kernels/attention/common/kernel.h"
#include "kernels/attention/mods/staged.h"

namespace kcd::attention {
namespace {

using expr::NodeId;
using expr::Op;

// Adds the clamped index of each dimension to `indices`, from a sum of indices times strides. A
// dimension whose index is the constant 0 has no term.
bool ReadIndices(const expr::Graph& graph, NodeId offset, std::map<int, NodeId>& indices) {
  const expr::Node& node = graph[offset];
  if (node.op == Op::kAdd) {
    return ReadIndices(graph, node.arg[0], indices) && ReadIndices(graph, node.arg[1], indices);
  }
  if (node.op != Op::kMul) return false;
  const int stride = graph[node.arg[0]].op == Op::kStride ? 0 : 1;
  const expr::Node& factor = graph[node.arg[stride]];
  return factor.op == Op::kStride && indices.emplace(factor.dim, node.arg[1 - stride]).second;
}

// What an index would be if its dimension had no end.
NodeId Unclamped(expr::Graph& graph, NodeId index, const PlanTensor& tensor, int dim) {
  const DType type = graph[index].dtype;
  const NodeId size =
      graph.Capture(Op::kSize, type, static_cast<int>(tensor.index), dim, {.min = 1});
  return graph.Substitute({&index, 1},
                          {{size, graph.Int(type, std::numeric_limits<int32_t>::max())}})[0];
}

bool IsVariable(const expr::Graph& graph, NodeId id, Variable variable) {
  if (graph[id].op == Op::kCast) id = graph[id].arg[0];
  return graph[id].op == Op::kVariable && graph[id].operand == variable;
}

std::optional<Table> TableOf(expr::Graph& graph, NodeId load, const PlanTensor& tensor) {
  std::map<int, NodeId> indices;
  if (!IsFloat(tensor.dtype) || SizeOf(tensor.dtype) != 2 ||
      !ReadIndices(graph, graph[load].arg[1], indices)) {
    return std::nullopt;
  }
  const NodeId zero = graph.Int(DType::kInt32, 0);
  Table table = {load, tensor, {zero, zero}};
  table.tensor.sizes.assign(4, 1);
  table.tensor.strides.assign(4, 0);
  std::array<bool, 4> is_taken = {};
  for (const auto& [dim, clamped] : indices) {
    const NodeId index = Unclamped(graph, clamped, tensor, dim);
    int place = is_taken[kBatch] ? kHead : kBatch;
    if (StageOf(graph[clamped]) == Stage::kHead) {
      table.head[place] = graph.Cast(DType::kInt32, clamped);
    } else if (IsVariable(graph, index, kQueryIndex) || IsVariable(graph, index, kKeyIndex)) {
      place = IsVariable(graph, index, kQueryIndex) ? kPosition : kFeature;
      table.in_range[clamped] = index;
    } else {
      return std::nullopt;
    }
    if (std::exchange(is_taken[place], true)) return std::nullopt;
    table.tensor.strides[place] = tensor.strides[dim];
    table.tensor.sizes[place] = tensor.sizes[dim];
  }
  return table.in_range.size() == 2 ? std::optional(table) : std::nullopt;
}

PlanTensor AlignedCopy(const PlanTensor& tensor, PlanBuilder& plan) {
  constexpr int kThreads = 256;
  PlanTensor copy = tensor;
  copy.sizes[kFeature] = CeilDiv(tensor.sizes[kFeature], 8) * 8;
  copy.strides = DenseStrides(copy.sizes, std::array{0, 1, 2, 3});
  copy.in_workspace = true;
  copy.byte_offset = plan.ReserveWorkspace(Product(copy.sizes) * 2);
  Kernel kernel(plan, "copy_table", "mods/copy_table.cuh");
  ParameterStruct& params = kernel.params();
  params.Pointer("const unsigned short*", "from", plan.AddressOf(tensor));
  params.Pointer("unsigned*", "to", plan.AddressOf(copy));
  params.Array("long long", "strides", 8, tensor.strides);
  params.Array("unsigned", "sizes", 4, tensor.sizes);
  params.Uint32("pairs_of_row", copy.sizes[kFeature] / 2);
  kernel.Launch({CeilDiv(Product(copy.sizes) / 2, kThreads)}, kThreads);
  return copy;
}

}  // namespace

std::optional<Table> Table::Find(expr::Graph& graph, NodeId score,
                                 std::span<const PlanTensor> tensors, const Extent& extent) {
  if (extent.sequences) return std::nullopt;
  for (const NodeId id : graph.Reachable({&score, 1})) {
    if (graph[id].op != Op::kLoad) continue;
    const auto operand = static_cast<uint32_t>(graph[graph[id].arg[0]].operand);
    const auto tensor = std::ranges::find(tensors, operand, &PlanTensor::index);
    std::optional<Table> table =
        tensor == tensors.end() ? std::nullopt : TableOf(graph, id, *tensor);
    if (!table) continue;
    std::vector<SymInt>& sizes = table->tensor.sizes;
    const std::vector<SymInt>& strides = table->tensor.strides;
    const SymBool covers = sizes[kPosition] >= extent.queries && sizes[kFeature] >= extent.keys &&
                           strides[kPosition] != 0 && extent.queries * extent.keys != 0 &&
                           Max(sizes[kBatch], sizes[kHead]) <= kMaxLength;
    if (!covers.Decide(fmt::format("`{}` has an element for every score", tensor->name))) continue;
    sizes[kPosition] = extent.queries;
    sizes[kFeature] = extent.keys;
    // A kernel clamps its indices to these sizes.
    for (const Dim dim : {kBatch, kHead}) sizes[dim] = Select(strides[dim] == 0, 1, sizes[dim]);
    return table;
  }
  return std::nullopt;
}

std::optional<PlanTensor> Table::ForTiles(const Extent& extent, PlanBuilder& plan) const {
  // TMA minds where a row starts, but not where it ends.
  PlanTensor starts = tensor;
  starts.sizes[kFeature] = 8;
  if (HasAlignedRows(starts, plan)) return tensor;
  const SymInt planes = tensor.sizes[kBatch] * tensor.sizes[kHead];
  const SymBool pays =
      2 * planes <= extent.batch * extent.heads && Product(tensor.sizes) <= 1 << 28;
  if (!pays.Decide(fmt::format("`{}` is small, and read several times", tensor.name)))
    return std::nullopt;
  return AlignedCopy(tensor, plan);
}

}  // namespace kcd::attention
