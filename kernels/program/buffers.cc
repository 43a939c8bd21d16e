#include "kernels/program/buffers.h"

#include <algorithm>

#include "kernels/fused/schedule.h"
#include "kernels/program/products.h"
#include "kernels/program/storing.h"

namespace kcd::program {
namespace {

// Whether a view of [batch, rows or columns, terms] can be the operand of a product's kernel. If
// so, that is guarded.
bool SuitsProduct(const PlanTensor& operand, PlanBuilder& plan) {
  const std::vector<SymInt>& strides = operand.strides;
  const auto has_rows = [&](int along, int across) {
    return strides[along] == 1 && strides[across] > 0 && strides[across] % kAlignedElements == 0;
  };
  return static_cast<bool>((has_rows(2, 1) || has_rows(1, 2)) &&
                           strides[0] % kAlignedElements == 0) &&
         plan.Aligned(operand, 2 * kAlignedElements);
}

// The batch of a product's operand is never its innermost dimension.
void PadRows(PlanTensor& buffer) {
  std::vector<int> order = StrideOrder(Examples(buffer.strides));
  const int last = buffer.rank() - 1;
  if (order.back() < last - 1 || buffer.sizes[order.back()].Is(1))
    order = AllDimensions(order.size());
  if (order.back() == last - 1 || order.back() == last)
    std::ranges::sort(order.begin(), order.end() - 1);
  Shape padded = buffer.sizes;
  padded[order.back()] = CeilDiv(padded[order.back()], kAlignedElements) * kAlignedElements;
  buffer.strides = DenseStrides(padded, order);
  buffer.has_padded_rows = true;
}

// The node of which a 16-bit output holds every element in order, or -1.
NodeId HeldBy(TensorGraph& graph, const Write& output) {
  const DType dtype = output.destination->dtype;
  if (SizeOf(dtype) != 2 || output.value.dtype != dtype ||
      !graph.nodes().IsZero(output.value.faults)) {
    return -1;
  }
  const Array value = {&graph, output.value.node, output.shape};
  return Viewed(graph, CastBeforeViews(value, dtype).node, /*in_order=*/true);
}

// Makes an output's memory the buffer, if it is dense and an operand's rows are aligned in it.
bool MoveInto(const Write& output, bool is_operand, PlanTensor& buffer) {
  const PlanTensor& tensor = *output.destination;
  const Shape shape = buffer.sizes;
  SymBool fits = Product(shape) == Product(output.shape) &&
                 (SymBool(!is_operand) || shape.back() % kAlignedElements == 0);
  const Shape dense = DenseStrides(output.shape, AllDimensions(output.shape.size()));
  for (size_t dim = 0; dim < dense.size(); ++dim) {
    fits = fits && (output.shape[dim] == 1 || tensor.strides[dim] == dense[dim]);
  }
  if (!fits) return false;
  buffer = tensor;
  buffer.sizes = shape;
  buffer.strides = DenseStrides(shape, AllDimensions(shape.size()));
  return true;
}

}  // namespace

void AddBuffer(TensorGraph& graph, NodeId node, Buffers& buffers) {
  const Array array{&graph, node, graph.ShapeOf(node)};
  buffers[node] = {.name = fmt::format("buffer{}", buffers.size()),
                   .dtype = graph.StoredType(node),
                   .sizes = array.shape,
                   .strides = DenseStrides(array.shape, graph.OrderOf(array)),
                   .example_alignment = fused::kVectorBytes,
                   .in_workspace = true};
}

std::set<NodeId> PlaceProducts(TensorGraph& graph, std::span<const NodeId> nodes,
                               const Captures& captures, std::vector<Write>& outputs,
                               Buffers& buffers, PlanBuilder& plan) {
  if (std::ranges::none_of(nodes, [&](NodeId node) { return graph.IsProduct(node); })) return {};
  const std::set<NodeId> operands = ComputedOperands(graph, nodes);
  for (const NodeId node : operands) PadRows(buffers.at(node));
  std::set<NodeId> in_outputs;
  std::erase_if(outputs, [&](const Write& output) {
    const NodeId node = HeldBy(graph, output);
    const bool is_operand = operands.contains(node);
    if (!buffers.contains(node) || !(is_operand || graph.IsProduct(node)) ||
        in_outputs.contains(node) || !MoveInto(output, is_operand, buffers.at(node))) {
      return false;
    }
    return in_outputs.insert(node).second;
  });
  for (const NodeId node : nodes) {
    if (!graph.IsProduct(node)) continue;
    for (const Array& operand : graph.DefinitionOf(node)->args) {
      const Work whole = {.shape = operand.shape};
      const auto view = Lowering(graph, buffers, whole, captures).MemoryViewedBy(operand);
      if (view && SuitsProduct(*view, plan)) continue;
      AddBuffer(graph, operand.node, buffers);
      PadRows(buffers.at(operand.node));
    }
  }
  return in_outputs;
}

}  // namespace kcd::program
