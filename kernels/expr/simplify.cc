#include "kernels/expr/simplify.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace kcd::expr {
namespace {

using Result = std::optional<NodeId>;

bool FitsInt32(const Node& node) { return node.range.Within(RangeOf(DType::kInt32)); }

// Whether a cast of `from` keeps its value, and makes it no narrower.
bool Widens(const Node& from, DType to) {
  if (from.dtype == DType::kBool) return true;
  if (IsFloat(from.dtype)) return IsFloat(to) && SizeOf(to) > SizeOf(from.dtype);
  return IsInteger(to) && RangeOf(from.dtype).Within(RangeOf(to));
}

// Whether a float64 is known to be a float32 too.
bool IsWidenedFloat32(const Graph& graph, const Node& node) {
  if (node.op == Op::kConstant) return static_cast<float>(node.value.f) == node.value.f;
  return node.op == Op::kCast && graph[node.arg[0]].dtype == DType::kFloat32;
}

NodeId CastEach(Graph& graph, const Node& node, DType from, DType to) {
  std::vector<NodeId> args;
  for (const NodeId arg : node.args()) {
    args.push_back(graph[arg].dtype == from ? graph.Cast(to, arg) : arg);
  }
  return graph.Apply(node.op, args);
}

Result SimplifyCast(Graph& graph, DType to, const Node value) {
  if (value.op == Op::kCast) {
    const Node first = graph[value.arg[0]];
    const bool direct = first.dtype == to || (!IsStorageOnly(first.dtype) && !IsStorageOnly(to));
    if (direct && Widens(first, value.dtype)) return graph.Cast(to, value.arg[0]);
  }
  // Arithmetic on scalars is float64. For these operations on widened float32s, computing in
  // float32 gives the same rounded result.
  constexpr std::array kSame = {Op::kNeg, Op::kAdd, Op::kSub, Op::kMul, Op::kDiv, Op::kSqrt};
  if (to == DType::kFloat32 && value.dtype == DType::kFloat64 &&
      std::ranges::count(kSame, value.op) != 0 &&
      std::ranges::all_of(value.args(),
                          [&](NodeId arg) { return IsWidenedFloat32(graph, graph[arg]); })) {
    return CastEach(graph, value, DType::kFloat64, to);
  }
  return std::nullopt;
}

Result SimplifySelect(Graph& graph, const Node& node) {
  const auto [condition, a, b] = node.arg;
  if (graph.ConstantValue(condition)) return graph.IsZero(condition) ? b : a;
  if (a == b) return a;
  if (node.dtype == DType::kBool) {
    if (graph.IsZero(b)) return graph.Apply(Op::kAnd, {condition, a});
    if (graph.ConstantValue(a) == 1.0) return graph.Apply(Op::kOr, {condition, b});
  }
  return std::nullopt;
}

Result SimplifyFloat(Graph& graph, const Node& node) {
  const NodeId a = node.arg[0];
  const std::optional<double> b = graph.ConstantValue(node.args().back());
  if (!b) return std::nullopt;
  int exponent = 0;
  switch (node.op) {
    case Op::kAdd:
    case Op::kSub:
      if (*b == 0 && std::signbit(*b) == (node.op == Op::kAdd)) return a;
      break;
    case Op::kMul:
      if (*b == 1) return a;
      break;
    case Op::kDiv:
      if (std::abs(std::frexp(*b, &exponent)) == 0.5 && std::abs(exponent) < 126) {
        return graph.Apply(Op::kMul, {a, graph.Float(node.dtype, 1 / *b)});
      }
      break;
    default:
      break;
  }
  return std::nullopt;
}

Result SimplifyByConstant(Graph& graph, const Node& node, int64_t b) {
  const NodeId a = node.arg[0];
  const Node first = graph[a];
  const bool power_of_two = b > 0 && std::has_single_bit(static_cast<uint64_t>(b));
  switch (node.op) {
    case Op::kAdd:
    case Op::kSub:
    case Op::kOr:
    case Op::kXor:
    case Op::kShiftLeft:
    case Op::kShiftRight:
      if (b == 0) return a;
      break;
    case Op::kAnd:
      if (b == (node.dtype == DType::kBool ? 1 : -1)) return a;
      break;
    case Op::kMul:
    case Op::kTruncDiv:
      if (b == 1) return a;
      break;
    case Op::kFloorDiv:
      if (!power_of_two) break;
      return graph.Apply(Op::kShiftRight,
                         {a, graph.Int(node.dtype, std::countr_zero(static_cast<uint64_t>(b)))});
    case Op::kMod:
      if (power_of_two) return graph.Apply(Op::kAnd, {a, graph.Int(node.dtype, b - 1)});
      break;
    case Op::kNe:
      if (b != 0) break;
      if (first.dtype == DType::kBool) return a;
      if (first.op == Op::kSelect && graph.IsZero(first.arg[2]) &&
          !graph[first.arg[1]].range.Contains(0)) {
        return first.arg[0];
      }
      break;
    default:
      break;
  }
  return std::nullopt;
}

Result SimplifyInteger(Graph& graph, const Node& node) {
  const NodeId a = node.arg[0];
  const NodeId b = node.args().back();
  const Range x = graph[a].range;
  const Range y = graph[b].range;
  switch (node.op) {
    case Op::kNot:
      if (graph[a].op == Op::kNot) return graph[a].arg[0];
      break;
    case Op::kAbs:
      if (x.min >= 0) return a;
      break;
    case Op::kAnd:
    case Op::kOr:
      if (a == b) return a;
      break;
    case Op::kSub:
    case Op::kXor:
    case Op::kNe:
    case Op::kLt:
      if (a == b) return graph.Int(node.dtype, 0);
      break;
    case Op::kEq:
    case Op::kLe:
      if (a == b) return graph.Bool(true);
      break;
    case Op::kMin:
    case Op::kMax:
      if (a == b || x.max <= y.min) return node.op == Op::kMin ? a : b;
      if (y.max <= x.min) return node.op == Op::kMin ? b : a;
      break;
    case Op::kMod:
    case Op::kFmod:
      if (x.min >= 0 && x.max < y.min) return a;
      break;
    default:
      break;
  }
  if (graph[b].op != Op::kConstant) return std::nullopt;
  return SimplifyByConstant(graph, node, y.min);
}

}  // namespace

std::optional<NodeId> Simplify(Graph& graph, const Node& node) {
  if (node.op == Op::kLoad) return std::nullopt;
  if (node.op == Op::kCast) return SimplifyCast(graph, node.dtype, graph[node.arg[0]]);

  const DType dtype = graph[node.args().back()].dtype;
  if (dtype == DType::kInt64 && FitsInt32(node) &&
      std::ranges::all_of(node.args(), [&](NodeId arg) { return FitsInt32(graph[arg]); })) {
    return graph.Cast(node.dtype, CastEach(graph, node, dtype, DType::kInt32));
  }
  if (node.op == Op::kSelect) return SimplifySelect(graph, node);
  return IsFloat(dtype) ? SimplifyFloat(graph, node) : SimplifyInteger(graph, node);
}

}  // namespace kcd::expr
