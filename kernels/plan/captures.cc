#include "kernels/plan/captures.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "kernels/expr/emitter.h"

namespace kcd {
namespace {

expr::TableLayout LayoutOf(const PlanTensor& tensor) {
  SymBool empty = false;
  SymInt largest = LastOffset(tensor);
  for (const SymInt size : tensor.sizes) {
    empty = empty || size == 0;
    largest = Max(largest, size);
  }
  if (empty) return {.empty = true};
  return {.small = static_cast<bool>(largest <= std::numeric_limits<int32_t>::max())};
}

template <class Operand>
const Operand& WithIndex(const std::vector<Operand>& operands, int index) {
  return *std::ranges::find(operands, static_cast<uint32_t>(index), &Operand::index);
}

template <class Value>
int OwnOperand(std::vector<Value>& known, const Value& value, const auto& is_it) {
  const auto place = std::ranges::find_if(known, is_it) - known.begin();
  if (place == std::ssize(known)) known.push_back(value);
  return kMaxOperands + static_cast<int>(place);
}

SymInt SizeOrStride(const PlanTensor& tensor, const expr::Node& node) {
  const SymInt size = tensor.sizes[node.dim];
  // A dimension of size 1 may have any stride, even one that does not fit.
  return node.op == expr::Op::kSize ? size : Select(size == 1, 0, tensor.strides[node.dim]);
}

}  // namespace

SymInt LastOffset(const PlanTensor& tensor) {
  SymInt offset = 0;
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    offset = offset + Max(tensor.sizes[dim] - 1, 0) * tensor.strides[dim];
  }
  return offset;
}

expr::Scope::Tensor& Captures::Add(const PlanTensor& tensor, expr::Scope& scope) {
  tensors_.push_back(tensor);
  return scope.tensors.emplace_back(expr::Scope::Tensor{
      .name = tensor.name,
      .operand = static_cast<int>(tensor.index),
      .dtype = tensor.dtype,
      .rank = tensor.rank(),
      .layout = [tensor] { return LayoutOf(tensor); },
  });
}

void Captures::Add(const PlanScalar& scalar, expr::Scope& scope) {
  scalars_.push_back(scalar);
  scope.scalars.push_back({scalar.name, static_cast<int>(scalar.index), scalar.dtype});
}

expr::NodeId Captures::Address(expr::Graph& graph, const PlanTensor& tensor) {
  const int operand = OwnOperand(addresses_, tensor, [&](const PlanTensor& known) {
    return known.in_workspace == tensor.in_workspace && known.index == tensor.index &&
           known.byte_offset.Is(tensor.byte_offset);
  });
  return graph.Capture(expr::Op::kAddress, tensor.dtype, operand);
}

expr::NodeId Captures::Integer(expr::Graph& graph, SymInt value, DType dtype) {
  if (value.IsConstant()) return graph.Int(dtype, value.example());
  const int operand = OwnOperand(integers_, value, [&](SymInt known) { return known.Is(value); });
  return graph.Capture(expr::Op::kSize, dtype, operand, 0, {.min = 0});
}

SymInt Captures::ValueOf(const expr::Node& scalar) const {
  return plan_.ValueOf(WithIndex(scalars_, scalar.operand), 0);
}

void Captures::AddMembers(const expr::Graph& graph, std::span<const expr::NodeId> roots,
                          ParameterStruct& parameter) const {
  for (const expr::NodeId id : graph.Reachable(roots)) {
    const expr::Node& node = graph[id];
    if (!expr::IsCapture(node.op)) continue;
    const std::string name = expr::CaptureName(id);
    if (parameter.Has(name)) continue;
    if (node.op == expr::Op::kScalar) {
      parameter.Scalar(name, WithIndex(scalars_, node.operand));
      continue;
    }
    const int own = node.operand - kMaxOperands;
    if (node.op == expr::Op::kAddress) {
      const PlanTensor& tensor = own < 0 ? WithIndex(tensors_, node.operand) : addresses_[own];
      parameter.Pointer(fmt::format("const {}*", expr::CType(tensor.dtype)), name,
                        plan_.AddressOf(tensor));
      continue;
    }
    const SymInt value =
        own < 0 ? SizeOrStride(WithIndex(tensors_, node.operand), node) : integers_[own];
    if (node.dtype == DType::kInt32) {
      parameter.Int32(name, value);
    } else {
      parameter.Int64(name, value);
    }
  }
}

void Captures::AddFaults(std::span<const expr::Fault> faults) const {
  for (size_t bit = 0; bit < faults.size(); ++bit) {
    if (plan_.AddFault(faults[bit].message) != bit + 1) {
      throw std::logic_error("an expression's faults must be the plan's first");
    }
  }
}

}  // namespace kcd
