#include "kernels/expr/reductions.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

namespace kcd::expr {
namespace {

constexpr std::array<std::string_view, 11> kNames = {
    "all", "amax", "amin", "any", "argmax", "argmin", "mean", "prod", "std", "sum", "var"};

bool IsSpread(std::string_view name) { return name == "var" || name == "std"; }

// The variance, or with `root` its square root, in two passes. The first finds a centre: the mean,
// kept among the elements, so that equal ones give exactly 0. The second also sums the deviations,
// which cancels the centre's error. Very wide or narrow deviations are scaled by a power of two, so
// that only a result that is itself out of range overflows or underflows.
NodeId Spread(Graph& graph, const Scope::Reducer& reducer, NodeId x, NodeId correction, bool root) {
  const DType dtype = graph[x].dtype;
  const auto apply = [&](Op op, auto... args) { return graph.Apply(op, {args...}); };
  const NodeId zero = graph.Int(dtype, 0);
  const NodeId count = graph.Cast(dtype, reducer.count);
  const NodeId mean = apply(Op::kDiv, reducer.fold(Fold::kSum, x), count);
  const NodeId least = reducer.fold(Fold::kMin, x);
  const NodeId greatest = reducer.fold(Fold::kMax, x);
  const NodeId centre =
      apply(Op::kSelect, apply(Op::kLe, mean, greatest), apply(Op::kMax, mean, least), greatest);

  const int wide = dtype == DType::kFloat32 ? 40 : 320;
  const auto power = [&](int exponent) { return graph.Float(dtype, std::ldexp(1.0, exponent)); };
  const NodeId range = apply(Op::kSub, greatest, least);
  const NodeId is_wide = apply(Op::kLt, power(wide), range);
  // Equal elements may be of any size, and so must not be scaled up.
  const NodeId is_narrow =
      apply(Op::kAnd, apply(Op::kLt, zero, range), apply(Op::kLt, range, power(-wide)));
  const auto factor = [&](int exponent) {
    return apply(Op::kSelect, is_wide, power(exponent),
                 apply(Op::kSelect, is_narrow, power(-exponent), power(0)));
  };
  const NodeId shrink = factor(-2 * wide - 4);
  const NodeId grow = factor(2 * wide + 4);

  const NodeId deviation =
      apply(Op::kSub, apply(Op::kMul, x, shrink), apply(Op::kMul, centre, shrink));
  const NodeId drift = reducer.fold(Fold::kSum, deviation);
  const NodeId squares = reducer.fold(Fold::kSum, apply(Op::kMul, deviation, deviation));
  const NodeId excess = apply(Op::kMul, drift, apply(Op::kDiv, drift, count));
  const NodeId spread = apply(Op::kMax, apply(Op::kSub, squares, excess), zero);
  const NodeId freedom = apply(Op::kSub, count, graph.Cast(dtype, correction));
  const NodeId shrunk = apply(Op::kDiv, spread, apply(Op::kMax, freedom, zero));
  return apply(Op::kMul, root ? apply(Op::kSqrt, shrunk) : apply(Op::kMul, shrunk, grow), grow);
}

struct Call {
  TypedNode input;
  std::optional<TypedNode> correction;
  bool broadcast = false;
};

// Gives nothing if the arguments do not suit the function.
std::optional<Call> Match(const Graph& graph, std::string_view name,
                          std::span<const Argument> args) {
  if (args.empty() || !args[0].value || !(args[0].keyword.empty() || args[0].keyword == "input")) {
    return std::nullopt;
  }
  Call call{*args[0].value};
  for (const Argument& arg : args.subspan(1)) {
    if (!arg.value || arg.value->kind != OperandKind::kPythonNumber) return std::nullopt;
    if (arg.keyword == "correction" && IsSpread(name) && !call.correction) {
      call.correction = arg.value;
    } else if (arg.keyword == "broadcast" && graph.ConstantValue(arg.value->node)) {
      call.broadcast = !graph.IsZero(arg.value->node);
    } else {
      return std::nullopt;
    }
  }
  return call;
}

// Whether the reduction's result can change when each element is taken several times.
bool CountsRepeats(std::string_view name) {
  return name == "sum" || name == "prod" || name == "argmax" || name == "argmin" || IsSpread(name);
}

}  // namespace

std::span<const std::string_view> ReductionNames() { return kNames; }

bool IsReduction(std::string_view name) { return std::ranges::count(kNames, name) != 0; }

bool IsSum(std::string_view name) { return name == "sum" || name == "mean" || IsSpread(name); }

TypedNode CallReduction(EagerBuilder& builder, const Scope::Reducer& reducer, std::string_view name,
                        std::span<const Argument> args) {
  Graph& graph = builder.graph();
  const std::optional<Call> call = Match(graph, name, args);
  if (!call) {
    return builder.Refuse(
        fmt::format("must be called as {}(x{}, broadcast=False); the request's `dims` and "
                    "`keepdim` hold for every reduction",
                    name, IsSpread(name) ? ", correction=1" : ""));
  }
  const TypedNode x = call->input;
  DType dtype = builder.CommonType(
      std::array{x, builder.Leaf(graph.Bool(false), DType::kBool, OperandKind::kTensor)});
  const auto fold = [&](Fold kind) {
    return reducer.fold(kind, graph.Cast(ComputeType(dtype), x.node));
  };
  if (reducer.forbid_repeats && CountsRepeats(name) && !call->broadcast) {
    const absl::Status status = reducer.forbid_repeats(name, x.node);
    if (!status.ok()) return builder.Fail(Message(status));
  }
  NodeId node = -1;
  if (name == "sum" || name == "prod") {
    if (!IsFloat(dtype)) dtype = DType::kInt64;
    node = fold(name == "sum" ? Fold::kSum : Fold::kProd);
  } else if (name == "amax" || name == "amin") {
    reducer.require_elements();
    node = fold(name == "amax" ? Fold::kMax : Fold::kMin);
  } else if (name == "any" || name == "all") {
    if (dtype != DType::kUint8) dtype = DType::kBool;
    node = reducer.fold(name == "any" ? Fold::kAny : Fold::kAll, builder.Truth(x).node);
  } else if (name == "argmax" || name == "argmin") {
    reducer.require_elements();
    // As in a comparison, values that round to one 16-bit float are a tie.
    node =
        reducer.fold(name == "argmax" ? Fold::kArgMax : Fold::kArgMin, builder.Cast(x, dtype).node);
    dtype = DType::kInt64;
  } else if (!IsFloat(dtype)) {
    return builder.Refuse(
        fmt::format("needs a float, not {}; write {}(cast(x, float32))", Name(dtype), name));
  } else if (name == "mean") {
    node = graph.Apply(Op::kDiv, {fold(Fold::kSum), graph.Cast(ComputeType(dtype), reducer.count)});
  } else {
    node = Spread(graph, reducer, graph.Cast(ComputeType(dtype), x.node),
                  call->correction ? call->correction->node : graph.Int(DType::kInt64, 1),
                  name == "std");
  }
  TypedNode result = builder.Leaf(node, dtype, OperandKind::kTensor);
  if (!graph.IsZero(x.faults)) result.faults = reducer.fold(Fold::kAny, x.faults);
  if (call->correction) result.faults = builder.Join(result.faults, call->correction->faults);
  result.exact = x.exact && (name == "amax" || name == "amin");
  return result;
}

NodeId FoldInLine(Graph& graph, Fold kind, std::span<const NodeId> terms) {
  const DType dtype = graph[terms[0]].dtype;
  Op combine = Info(kind).combine;
  if (dtype == DType::kBool && combine == Op::kMax) combine = Op::kOr;
  if (dtype == DType::kBool && combine == Op::kMin) combine = Op::kAnd;
  // A sum starts from 0, so that one of negative zeros is 0.
  NodeId total =
      kind == Fold::kSum ? graph.Apply(combine, {terms[0], graph.Int(dtype, 0)}) : terms[0];
  for (const NodeId term : terms.subspan(1)) total = graph.Apply(combine, {total, term});
  if (!Info(kind).gives_position) return total;
  NodeId position = graph.Int(DType::kInt64, std::ssize(terms) - 1);
  for (int64_t i = std::ssize(terms) - 2; i >= 0; --i) {
    const NodeId is_nan = graph.Apply(Op::kNe, {terms[i], terms[i]});
    const NodeId is_it = graph.Apply(Op::kOr, {graph.Apply(Op::kEq, {terms[i], total}), is_nan});
    position = graph.Apply(Op::kSelect, {is_it, graph.Int(DType::kInt64, i), position});
  }
  return position;
}

}  // namespace kcd::expr
