#include "kernels/expr/eager_builder.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "base/text.h"
#include "kernels/expr/interpreter.h"

namespace kcd::expr {
namespace {

constexpr size_t kMaxFaults = 31;

bool IsFloat8(DType dtype) { return IsFloat(dtype) && SizeOf(dtype) == 1; }

// The rank in type promotion of a dtype's category: bool, integer or float.
int Category(DType dtype) {
  if (IsFloat(dtype)) return 2;
  return IsInteger(dtype) ? 1 : 0;
}

// torch.promote_types.
DType Promote(DType a, DType b) {
  if (a == b) return a;
  if (Category(a) != Category(b)) return Category(a) > Category(b) ? a : b;
  if (SizeOf(a) != SizeOf(b)) return SizeOf(a) > SizeOf(b) ? a : b;
  // Neither holds the other: they are uint8 and int8, or two narrow floats.
  return IsFloat(a) ? DType::kFloat32 : DType::kInt16;
}

// What an operation on bools is, for those that PyTorch allows on them.
Op OnBools(Op op) {
  if (op == Op::kAdd || op == Op::kMax) return Op::kOr;
  if (op == Op::kMul || op == Op::kMin) return Op::kAnd;
  return op;
}

// Whether converting `value` to `dtype` can change it.
bool IsForeign(const TypedNode& value, DType dtype) {
  return value.dtype != dtype && value.dtype != DType::kBool;
}

}  // namespace

void EagerBuilder::MoveTo(size_t offset, std::string_view spelling) {
  offset_ = offset;
  spelling_ = spelling;
}

TypedNode EagerBuilder::Fail(std::string_view message) {
  if (status_.ok()) status_ = source_.Error(offset_, message);
  return Float(0);
}

TypedNode EagerBuilder::Refuse(std::string_view complaint) {
  return Fail(fmt::format("{} {}", Quoted(spelling_), complaint));
}

TypedNode EagerBuilder::Bool(bool value) {
  return Leaf(graph_.Bool(value), DType::kBool, OperandKind::kPythonNumber);
}

TypedNode EagerBuilder::Int(int64_t value) {
  return Leaf(graph_.Int(DType::kInt64, value), DType::kInt64, OperandKind::kPythonNumber);
}

TypedNode EagerBuilder::Float(double value) {
  return Leaf(graph_.Float(DType::kFloat64, value), DType::kFloat64, OperandKind::kPythonNumber);
}

TypedNode EagerBuilder::Leaf(NodeId node, DType dtype, OperandKind kind) {
  node = graph_.Cast(ComputeType(dtype), node);
  return {.node = node,
          .dtype = dtype,
          .kind = kind,
          .faults = NoFaults(),
          .exact = IsExact(node, dtype)};
}

bool EagerBuilder::IsExact(NodeId node, DType dtype) const {
  if (!IsStorageOnly(dtype)) return false;
  const Node& of = graph_[node];
  if (of.op == Op::kConstant) return Convert(of.value, of.dtype, dtype).f == of.value.f;
  if (of.op != Op::kCast) return false;
  return graph_[of.arg[0]].dtype == dtype || graph_[of.arg[0]].dtype == DType::kBool;
}

DType EagerBuilder::CommonType(std::span<const TypedNode> values, bool as_float) {
  const DType default_float =
      DominantKind(values) == OperandKind::kPythonNumber ? DType::kFloat64 : DType::kFloat32;
  std::map<OperandKind, DType> by_kind;
  for (const TypedNode& value : values) {
    if (IsFloat8(value.dtype)) {
      Refuse(fmt::format("cannot take {}; write cast(x, float32) first", Name(value.dtype)));
    }
    const bool is_default = value.kind == OperandKind::kPythonNumber && IsFloat(value.dtype);
    const DType dtype = is_default ? default_float : value.dtype;
    DType& slot = by_kind.try_emplace(value.kind, dtype).first->second;
    slot = Promote(slot, dtype);
  }
  // An operand of lower priority decides the dtype only if its category is higher.
  DType common = DType::kBool;
  for (const OperandKind kind :
       {OperandKind::kTensor, OperandKind::kZeroDimTensor, OperandKind::kPythonNumber}) {
    const auto found = by_kind.find(kind);
    if (found != by_kind.end() && Category(found->second) > Category(common)) {
      common = found->second;
    }
  }
  return as_float && !IsFloat(common) ? default_float : common;
}

NodeId EagerBuilder::Promoted(TypedNode value, DType dtype) {
  return graph_.Cast(ComputeType(dtype), value.node);
}

NodeId EagerBuilder::Rounded(TypedNode value, DType dtype) {
  rounded_argument_ |= IsStorageOnly(value.dtype) && !value.exact;
  if (IsStorageOnly(dtype) && IsForeign(value, dtype)) converted_.push_back(value.node);
  value = Settled(value);
  if (value.dtype == dtype) return value.node;
  return graph_.Cast(ComputeType(dtype), graph_.Cast(dtype, value.node));
}

TypedNode EagerBuilder::Settled(TypedNode value) {
  if (!IsStorageOnly(value.dtype) || value.exact) return value;
  value.node = graph_.Cast(DType::kFloat32, graph_.Cast(value.dtype, value.node));
  value.exact = true;
  return value;
}

TypedNode EagerBuilder::Retyped(TypedNode value, DType dtype) {
  if (value.dtype == dtype) return value;
  value.node = Promoted(value, dtype);
  value.dtype = dtype;
  value.exact = IsExact(value.node, dtype);
  return value;
}

TypedNode EagerBuilder::Converted(TypedNode value, DType dtype) {
  if (!IsStorageOnly(dtype) || value.dtype == dtype || value.kind == OperandKind::kPythonNumber) {
    return Retyped(value, dtype);
  }
  return Cast(value, dtype);
}

TypedNode EagerBuilder::AsNumber(TypedNode value) {
  if (value.dtype != DType::kBool) {
    value = Cast(value, IsFloat(value.dtype) ? DType::kFloat64 : DType::kInt64);
  }
  value.kind = OperandKind::kPythonNumber;
  return value;
}

TypedNode EagerBuilder::Selectable(TypedNode value, DType dtype) {
  return IsStorageOnly(dtype) && value.dtype != dtype ? Cast(value, dtype) : Retyped(value, dtype);
}

TypedNode EagerBuilder::Operand(Op op, TypedNode value, bool is_last, DType dtype) {
  if (!IsStorageOnly(dtype)) return GivesBool(op) ? Cast(value, dtype) : Retyped(value, dtype);
  const bool is_scalar = value.dtype != dtype && value.kind != OperandKind::kTensor;
  const bool is_divisor = is_last && (op == Op::kDiv || op == Op::kFloorDiv || op == Op::kTruncDiv);
  // A scalar factor or divisor is not rounded, so a float16 tensor can be multiplied or divided by
  // 65536.0, as in eager.
  const bool scales = is_scalar && (op == Op::kMul || is_divisor);
  if (scales || ((op == Op::kMul || op == Op::kDiv) && !expects_rounding_)) {
    if (IsForeign(value, dtype)) unconverted_.push_back(value.node);
    return Retyped(value, dtype);
  }
  if (Info(op).is_sensitive || (is_scalar && op == Op::kPow)) return Cast(value, dtype);
  return Info(op).keeps_bits ? Selectable(value, dtype) : Converted(value, dtype);
}

TypedNode EagerBuilder::Fitted(TypedNode value, DType dtype) {
  if (value.kind != OperandKind::kPythonNumber || !IsInteger(dtype) ||
      graph_[value.node].range.Within(RangeOf(dtype))) {
    return value;
  }
  const std::string message = fmt::format(
      "{} is given a number that does not fit {}; cast the "
      "tensor to int64",
      Quoted(spelling_), Name(dtype));
  if (graph_.ConstantValue(value.node)) return Fail(message);
  const NodeId wrapped = graph_.Cast(value.dtype, graph_.Cast(dtype, value.node));
  value.faults = Join(value.faults, Raise(graph_.Apply(Op::kNe, {wrapped, value.node}), message));
  return value;
}

TypedNode EagerBuilder::Apply(Op op, std::initializer_list<TypedNode> args) {
  const TypedNode a = *args.begin();
  const TypedNode b = *std::prev(args.end());
  const OperandKind kind = DominantKind(args);
  const bool python = kind == OperandKind::kPythonNumber;
  if (Info(op).rounds_to_integer && IsInteger(a.dtype)) return a;
  if (op == Op::kSub && !python && (a.dtype == DType::kBool || b.dtype == DType::kBool)) {
    return Refuse("cannot take a bool; use `~` or `^`, or cast it");
  }

  const bool negative_power = op == Op::kPow && graph_.ConstantValue(b.node).value_or(0) < 0 &&
                              b.kind == OperandKind::kPythonNumber;
  DType dtype = CommonType(args, Info(op).domain == kFloats || (negative_power && python));
  if (!IsFloat(dtype) && op == Op::kClampMin) op = Op::kMax;
  if (!IsFloat(dtype) && op == Op::kClampMax) op = Op::kMin;
  if (dtype == DType::kBool && (Info(op).domain & kBools) == 0) {
    if (python) dtype = DType::kInt64;
    if (!python) op = OnBools(op);
  }
  if ((Info(op).domain & DomainOf(dtype)) == 0) {
    return Refuse(IsFloat(dtype)
                      ? fmt::format("takes bools and integers, not {}; cast it, or bracket the "
                                    "comparisons, as in `(a < b) & (c < d)`",
                                    Name(dtype))
                      : "cannot take a bool; cast it to an integer or a float");
  }
  if (negative_power && !IsFloat(dtype)) {
    return Refuse("cannot raise an integer to a negative power; make either one a float");
  }

  NodeId faults = NoFaults();
  bool exact = Info(op).keeps_bits;
  std::vector<NodeId> nodes;
  for (TypedNode arg : args) {
    if (op == Op::kMin || op == Op::kMax) arg = Fitted(arg, dtype);
    arg = Operand(op, arg, nodes.size() + 1 == args.size(), dtype);
    nodes.push_back(arg.node);
    exact = exact && arg.exact;
    faults = Join(faults, arg.faults);
  }
  if (dtype == DType::kBool && (op == Op::kAnd || op == Op::kOr)) faults = LogicalFaults(op, a, b);
  if (IsInteger(dtype) && Info(op).divides) {
    const NodeId by_zero = graph_.Apply(Op::kEq, {nodes[1], graph_.Int(dtype, 0)});
    faults = Join(faults, Raise(by_zero, "an integer is divided by zero"));
  }
  if (IsInteger(dtype) && op == Op::kPow && b.kind == OperandKind::kPythonNumber) {
    const NodeId negative = graph_.Apply(Op::kLt, {nodes[1], graph_.Int(dtype, 0)});
    faults = Join(faults, Raise(negative,
                                "an integer is raised to a negative power; make either "
                                "one a float"));
  }

  const bool expand = op == Op::kPow && (a.kind == OperandKind::kPythonNumber) !=
                                            (b.kind == OperandKind::kPythonNumber);
  const NodeId node = expand ? Power(nodes[0], nodes[1]) : graph_.Apply(op, nodes);
  if (python && IsInteger(dtype)) CheckLiteralOverflow(op, nodes, node);
  if (GivesBool(op)) return {node, DType::kBool, kind, faults};
  return {.node = node,
          .dtype = dtype,
          .kind = kind,
          .faults = faults,
          .exact = exact || IsExact(node, dtype)};
}

// The special cases are eager PyTorch's, in which (-inf) ** 0.5 is NaN.
NodeId EagerBuilder::Power(NodeId base, NodeId exponent) {
  const DType dtype = graph_[base].dtype;
  const NodeId one = graph_.Int(dtype, 1);
  const std::optional<double> n = graph_.ConstantValue(exponent);
  const auto square = [&] { return graph_.Apply(Op::kMul, {base, base}); };
  if (n == 0.0) return one;
  if (n == 1.0) return base;
  if (n == 2.0) return square();
  if (n == 3.0) return graph_.Apply(Op::kMul, {square(), base});
  if (IsFloat(dtype)) {
    if (n == 0.5) return graph_.Apply(Op::kSqrt, {base});
    if (n == -0.5) return graph_.Apply(Op::kRsqrt, {base});
    if (n == -1.0) return graph_.Apply(Op::kDiv, {one, base});
    if (n == -2.0) return graph_.Apply(Op::kDiv, {one, square()});
    if (graph_.ConstantValue(base) == 2.0) return graph_.Apply(Op::kExp2, {exponent});
  }
  return graph_.Apply(Op::kPow, {base, exponent});
}

// Python's integers never wrap, so a constant that did would be wrong in silence.
void EagerBuilder::CheckLiteralOverflow(Op op, std::span<const NodeId> args, NodeId result) {
  const std::optional<double> a = graph_.ConstantValue(args.front());
  const std::optional<double> b = graph_.ConstantValue(args.back());
  if (!a || !b) return;
  const double wrapped = graph_.ConstantValue(result).value();
  double exact = wrapped;
  if (op == Op::kAdd) exact = *a + *b;
  if (op == Op::kSub) exact = *a - *b;
  if (op == Op::kMul) exact = *a * *b;
  if (op == Op::kPow) exact = std::pow(*a, *b);
  if (op == Op::kShiftLeft) exact = *a * std::exp2(*b);
  if (std::abs(exact - wrapped) > 0x1p63) Refuse("gives more than an int64 holds; use a float");
}

// One side's faults cannot reach the result if the other side, being sound, decides it alone.
NodeId EagerBuilder::LogicalFaults(Op op, TypedNode a, TypedNode b) {
  const NodeId none = NoFaults();
  if (a.faults == none && b.faults == none) return none;
  const auto undecided = [&](NodeId side) {
    return op == Op::kAnd ? side : graph_.Apply(Op::kNot, {side});
  };
  const NodeId b_faulted = graph_.Apply(Op::kNe, {b.faults, none});
  const NodeId a_counts = graph_.Apply(Op::kOr, {undecided(b.node), b_faulted});
  const NodeId from_a = graph_.Apply(Op::kSelect, {a_counts, a.faults, none});
  return Join(from_a, graph_.Apply(Op::kSelect, {undecided(a.node), b.faults, none}));
}

TypedNode EagerBuilder::Where(TypedNode condition, TypedNode if_true, TypedNode if_false) {
  if (condition.dtype != DType::kBool) {
    return Refuse(fmt::format("needs a bool condition, not {}; compare it, as in `x != 0`",
                              Name(condition.dtype)));
  }
  // A bool never raises the common type, but a tensor of them makes Python's floats float32.
  const std::array all = {if_true, if_false, condition};
  const DType dtype = CommonType(all);
  if_true = Selectable(Fitted(if_true, dtype), dtype);
  if_false = Selectable(Fitted(if_false, dtype), dtype);
  const NodeId node = graph_.Apply(Op::kSelect, {condition.node, if_true.node, if_false.node});
  const NodeId chosen =
      graph_.Apply(Op::kSelect, {condition.node, if_true.faults, if_false.faults});
  return {.node = node,
          .dtype = dtype,
          .kind = DominantKind(all),
          .faults = Join(condition.faults, chosen),
          .exact = if_true.exact && if_false.exact};
}

TypedNode EagerBuilder::Cast(TypedNode value, DType dtype) {
  return {.node = Rounded(value, dtype),
          .dtype = dtype,
          .kind = Dominant(value.kind, OperandKind::kZeroDimTensor),
          .faults = value.faults,
          .exact = IsStorageOnly(dtype)};
}

TypedNode EagerBuilder::Truth(TypedNode value) {
  return {Rounded(value, DType::kBool), DType::kBool, value.kind, value.faults};
}

TypedNode EagerBuilder::LookUp(const Scope::Tensor& tensor, std::span<const TypedNode> indices,
                               bool clamp) {
  if (std::ssize(indices) != tensor.rank) {
    return Fail(
        fmt::format("`{}` has {} dimension{}, but is given {}; give one index for each",
                    tensor.name, tensor.rank, tensor.rank == 1 ? "" : "s",
                    indices.size() == 1 ? "1 index" : fmt::format("{} indices", indices.size())));
  }
  OperandKind kind = OperandKind::kZeroDimTensor;
  NodeId faults = NoFaults();
  for (const TypedNode& index : indices) {
    if (!IsInteger(index.dtype)) {
      return Fail(fmt::format("an index into `{}` is {}; use `//` or cast(i, int64)", tensor.name,
                              Name(index.dtype)));
    }
    kind = Dominant(kind, index.kind);
    faults = Join(faults, index.faults);
  }

  const TableLayout layout = tensor.layout && tensor.rank > 0 ? tensor.layout() : TableLayout{};
  if (layout.empty) {
    const std::string message = fmt::format("`{}` is looked up, but is empty", tensor.name);
    return {graph_.Int(ComputeType(tensor.dtype), 0), tensor.dtype, kind,
            Join(faults, Raise(graph_.Bool(true), message))};
  }

  const DType offset_type = layout.small ? DType::kInt32 : DType::kInt64;
  NodeId offset = graph_.Int(offset_type, 0);
  for (int dim = 0; dim < tensor.rank; ++dim) {
    const bool narrow = graph_[indices[dim].node].range.Within(RangeOf(DType::kInt32));
    const DType type = narrow ? offset_type : DType::kInt64;
    const NodeId index = graph_.Cast(type, indices[dim].node);
    const NodeId size =
        graph_.Cast(type, graph_.Capture(Op::kSize, offset_type, tensor.operand, dim, {.min = 1}));
    const std::string message =
        fmt::format("an index is out of range for dimension {} of `{}`", dim, tensor.name);
    const NodeId clamped = InRange(Wrapped(index, size), size, clamp ? "" : message, faults);
    const NodeId stride = graph_.Capture(Op::kStride, offset_type, tensor.operand, dim, {.min = 0});
    offset = graph_.Apply(
        Op::kAdd, {offset, graph_.Apply(Op::kMul, {graph_.Cast(offset_type, clamped), stride})});
  }
  const NodeId address = graph_.Capture(Op::kAddress, tensor.dtype, tensor.operand);
  TypedNode value = Leaf(graph_.Apply(Op::kLoad, {address, offset}), tensor.dtype, kind);
  value.faults = faults;
  return value;
}

NodeId EagerBuilder::Wrapped(NodeId index, NodeId size) {
  const NodeId negative = graph_.Apply(Op::kLt, {index, graph_.Int(graph_[index].dtype, 0)});
  return graph_.Apply(Op::kSelect, {negative, graph_.Apply(Op::kAdd, {index, size}), index});
}

NodeId EagerBuilder::InRange(NodeId index, NodeId size, std::string_view message, NodeId& faults) {
  const DType type = graph_[index].dtype;
  const NodeId last = graph_.Apply(Op::kSub, {size, graph_.Int(type, 1)});
  const NodeId below = graph_.Apply(Op::kMin, {index, last});
  const NodeId clamped = graph_.Apply(Op::kMax, {below, graph_.Int(type, 0)});
  if (!message.empty()) {
    faults = Join(faults, Raise(graph_.Apply(Op::kNe, {clamped, index}), message));
  }
  return clamped;
}

NodeId EagerBuilder::Raise(NodeId condition, std::string_view message) {
  if (graph_.IsZero(condition)) return NoFaults();
  const auto is_same = [&](const Fault& fault) {
    return fault.condition == condition && fault.message.ends_with(message);
  };
  size_t bit = std::ranges::find_if(faults_, is_same) - faults_.begin();
  if (bit == kMaxFaults) {
    Fault& shared = faults_[--bit];
    shared.message = "an index is out of range, or an integer operation has no result";
    shared.condition = graph_.Apply(Op::kOr, {shared.condition, condition});
  } else if (bit == faults_.size()) {
    faults_.push_back({fmt::format("{}: {}", source_.Place(offset_), message), condition});
  }
  return graph_.Apply(Op::kSelect,
                      {condition, graph_.Int(DType::kInt32, int64_t{1} << bit), NoFaults()});
}

}  // namespace kcd::expr
