#include "kernels/program/call.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "kernels/fused/outputs.h"
#include "kernels/plan/operands.h"
#include "kernels/program/views.h"

namespace kcd::program {
namespace {

using expr::Op;
using expr::OperandKind;

// A value on its way to an output may have more than a tensor does.
constexpr int kMostDimensions = 2 * kMaxRank;

bool IsList(Takes takes) {
  return takes == Takes::kTensors || takes == Takes::kDims || takes == Takes::kIntegers;
}

std::optional<SymInt> Evaluate(const expr::Node& node, SymInt a, SymInt b) {
  const bool by_constant = b.IsConstant() && b.example() >= 0;
  switch (node.op) {
    case Op::kNeg:
      return 0 - a;
    case Op::kAdd:
      return a + b;
    case Op::kSub:
      return a - b;
    case Op::kMul:
      if (std::abs(static_cast<double>(a.example()) * static_cast<double>(b.example())) >
          kMaxElements) {
        return std::nullopt;
      }
      return a * b;
    case Op::kFloorDiv:
      return b != 0 ? std::optional(a / b) : std::nullopt;
    case Op::kMod:
      return b != 0 ? std::optional(a % b) : std::nullopt;
    case Op::kMin:
      return Min(a, b);
    case Op::kMax:
      return Max(a, b);
    // The graph has these two in place of `//` and `%` by a power of two.
    case Op::kShiftRight:
      return by_constant && b.example() < 63 ? std::optional(a / PowerOfTwo(b)) : std::nullopt;
    case Op::kAnd:
      if (!by_constant || (b.example() & (b.example() + 1)) != 0) return std::nullopt;
      return a % (b + 1);
    default:
      return std::nullopt;
  }
}

// An integer that is computed from literals and sizes alone, as a value of the plan.
std::optional<SymInt> Symbolic(TensorGraph& graph, NodeId root) {
  const expr::Graph& nodes = graph.nodes();
  const bool is_leaf = expr::IsLeaf(nodes[root].op);
  std::map<NodeId, SymInt> values;
  for (const NodeId id : is_leaf ? std::vector{root} : nodes.Reachable({&root, 1})) {
    const expr::Node& node = nodes[id];
    std::optional<SymInt> value;
    if (const Definition* definition = graph.DefinitionOf(id)) {
      if (const Size* size = definition->As<Size>()) value = size->value;
    } else if (node.op == Op::kConstant) {
      value = node.value.i;
    } else if (node.op == Op::kCast && IsInteger(node.dtype) &&
               nodes[node.arg[0]].range.Within(expr::RangeOf(node.dtype))) {
      // The graph narrows whatever is known to fit.
      value = values[node.arg[0]];
    } else if (!node.args().empty()) {
      value = Evaluate(node, values[node.arg[0]], values[node.args().back()]);
    }
    if (!value || IsFloat(node.dtype) || !expr::RangeOf(node.dtype).Contains(value->example()) ||
        value->example() > kMaxElements || value->example() < -kMaxElements) {
      return std::nullopt;
    }
    values[id] = *value;
  }
  return values[root];
}

}  // namespace

int Context::NumberOf(const Shape& shape) {
  if (shape.empty()) return 0;
  shapes.push_back(shape);
  return static_cast<int>(shapes.size()) - 1;
}

absl::Status Call::Read(const Function& function, std::span<const expr::Argument> args) {
  int rank = 0;
  for (size_t i = 0; i < args.size(); ++i) {
    const Parameter& parameter = function.parameters[i];
    if (!args[i].value && !args[i].text && !args[i].items) {
      if (i < function.required) return InvalidArgument("needs its `{}`, not None", parameter.name);
      continue;
    }
    Given& given = given_[parameter.name];
    KCD_RETURN_IF_ERROR(Read(parameter, args[i], rank, given));
    if (i == 0 && !given.values.empty()) rank = ArrayOf(given.values[0]).rank();
  }
  return absl::OkStatus();
}

absl::Status Call::Read(const Parameter& parameter, const expr::Argument& arg, int rank,
                        Given& given) {
  const auto [name, takes] = parameter;
  if (arg.text.has_value() != (takes == Takes::kWord)) {
    return InvalidArgument("needs {} for `{}`", arg.text ? "a value, not text," : "text", name);
  }
  if (arg.items && !IsList(takes)) return InvalidArgument("cannot take a list for `{}`", name);
  given.word = arg.text.value_or("");
  if (arg.text) return absl::OkStatus();

  for (const TypedNode& value :
       arg.items.value_or(std::vector(1, arg.value.value_or(TypedNode{})))) {
    const bool is_number = value.kind == OperandKind::kPythonNumber;
    if (takes == Takes::kTensor || takes == Takes::kTensors || takes == Takes::kNumber) {
      const DType dtype = fused::NaturalType(value);
      given.values.push_back(
          is_number && takes != Takes::kNumber
              ? Result(ArrayOf(value).With(builder_.Cast(value, dtype).node), dtype, value.faults)
              : value);
      continue;
    }
    const std::optional<SymInt> integer = is_number ? Symbolic(graph(), value.node) : std::nullopt;
    if (!integer) {
      return InvalidArgument(
          "needs an integer of at most 2^52 for `{}`, made of literals and size(x, d) with + - * "
          "// %, min and max",
          name);
    }
    given.integers.push_back(*integer);
    if (takes == Takes::kInteger || takes == Takes::kIntegers) continue;

    // As in PyTorch, a 0-d tensor has a dimension 0 to reduce.
    const int limit = takes == Takes::kDims ? std::max(rank, 1) : rank + (takes == Takes::kNewDim);
    const int64_t dim = integer->Specialise();
    if (dim < -limit || dim >= limit) {
      return InvalidArgument("is given dimension {}, but its tensor has {}", dim, rank);
    }
    const int at = static_cast<int>(dim < 0 ? dim + limit : dim);
    if (std::ranges::count(given.dims, at) != 0) {
      return InvalidArgument("is given dimension {} twice; remove one", at);
    }
    if (rank > 0 || takes == Takes::kNewDim) given.dims.push_back(at);
  }
  if (takes == Takes::kTensors && given.values.empty()) {
    return InvalidArgument("needs at least one tensor in `{}`", name);
  }
  return absl::OkStatus();
}

const Call::Given& Call::Find(std::string_view name) const {
  static const auto* const nothing = new Given;
  const auto found = given_.find(name);
  return found == given_.end() ? *nothing : found->second;
}

TypedNode Call::Result(const Array& array, DType dtype, NodeId faults) {
  const auto kind = array.shape.empty() ? OperandKind::kZeroDimTensor : OperandKind::kTensor;
  TypedNode result = builder_.Leaf(array.node, dtype, kind);
  result.faults = faults;
  result.shape = context_.NumberOf(array.shape);
  return result;
}

NodeId Call::AnyFault(const Array& faults) {
  return Reshape(Fold(expr::Fold::kAny, faults, AllDimensions(faults.shape.size())), {}).node;
}

TypedNode Call::Moved(const TypedNode& value, const std::function<Array(const Array&)>& map) {
  const Array moved = map(ArrayOf(value));
  TypedNode result = Result(moved, value.dtype, map(FaultsOf(value)).node);
  result.exact = value.exact;
  return result;
}

std::vector<int> Call::ReducedDims() const {
  std::vector<int> dims = Dims("dim").empty() ? AllDimensions(Input().shape.size()) : Dims("dim");
  std::ranges::sort(dims);
  return dims;
}

TypedNode Call::Reduced(const TypedNode& kept) {
  if (Flag("keepdim")) return kept;
  return Moved(kept, [dims = ReducedDims()](const Array& x) { return Squeeze(x, dims); });
}

absl::StatusOr<Array> Call::Indices(const TypedNode& index, SymInt size, bool wraps,
                                    std::string_view what, NodeId& faults) {
  if (!IsInteger(index.dtype)) {
    return InvalidArgument("is given an index that is {}; use `//` or cast(i, int64)",
                           Name(index.dtype));
  }
  expr::Graph& nodes = graph().nodes();
  faults = builder_.Join(faults, index.faults);
  if (size.Is(0)) {
    faults =
        builder_.Join(faults, builder_.Raise(nodes.Bool(true), fmt::format("{} is empty", what)));
    return ArrayOf(index).With(nodes.Int(DType::kInt32, 0));
  }
  const NodeId limit = graph().Integer(size).node;
  NodeId node = nodes.Cast(DType::kInt64, index.node);
  if (wraps) node = builder_.Wrapped(node, limit);
  const std::string message = fmt::format("an index is out of range for {}", what);
  node = builder_.InRange(node, limit, context_.clamp_indices ? "" : message, faults);
  return ArrayOf(index).With(node).As(IndexType(size));
}

absl::Status CheckShape(const Shape& shape) {
  if (shape.size() > kMostDimensions) {
    return InvalidArgument("gives {} dimensions, past the limit of {}; merge some", shape.size(),
                           kMostDimensions);
  }
  double count = 1;
  for (const SymInt size : shape) {
    if (size < 0)
      return InvalidArgument("gives the shape {}, which has a negative size", Text(shape));
    count *= static_cast<double>(std::max<int64_t>(size.example(), 1));
  }
  if (count <= kMaxElements) return absl::OkStatus();
  return InvalidArgument("gives the shape {}, past the limit of 2^52 elements", Text(shape));
}

absl::StatusOr<Shape> CheckedBroadcast(const Shape& a, const Shape& b) {
  for (size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const SymInt first = a[a.size() - back];
    const SymInt second = b[b.size() - back];
    if (first.Is(1) || second.Is(1) || Same(first, second)) continue;
    return InvalidArgument(
        "is given the shapes {} and {}, which do not broadcast; counting from the last dimension, "
        "sizes must be equal or 1",
        Text(a), Text(b));
  }
  Shape shape = Broadcast(a, b);
  KCD_RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

std::string Text(const Shape& shape) { return ShapeText(Examples(shape)); }

}  // namespace kcd::program
