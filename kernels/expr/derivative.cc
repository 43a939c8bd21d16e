#include "kernels/expr/derivative.h"

#include <numbers>
#include <optional>
#include <ranges>

namespace kcd::expr {
namespace {

using enum Op;

// A node with operators, so that the rules below read as formulas.
struct N {
  Graph* graph;
  NodeId id;

  N Constant(double value) const { return {graph, graph->Float((*graph)[id].dtype, value)}; }
};

template <class... Rest>
N Do(Op op, N first, Rest... rest) {
  return {first.graph, first.graph->Apply(op, {first.id, rest.id...})};
}
N operator-(N a) { return Do(kNeg, a); }
N operator+(N a, N b) { return Do(kAdd, a, b); }
N operator-(N a, N b) { return Do(kSub, a, b); }
N operator*(N a, N b) { return Do(kMul, a, b); }
N operator/(N a, N b) { return Do(kDiv, a, b); }
N operator*(N a, double b) { return a * a.Constant(b); }

N Sign(N a) {
  const N zero = a.Constant(0);
  const N if_not_positive = Do(kSelect, Do(kLt, a, zero), a.Constant(-1), zero);
  return Do(kSelect, Do(kLt, zero, a), a.Constant(1), if_not_positive);
}

// What `g`, the gradient of y = op(a), gives to a. Nothing means that it is always 0.
std::optional<N> OfUnary(Op op, N g, N a, N y) {
  const N one = a.Constant(1);
  switch (op) {
    case kNeg:
      return -g;
    case kAbs:
      return g * Sign(a);
    case kSqrt:
      return g / (y + y);
    case kRsqrt:
      return g * (y * y * y * -0.5);
    case kExp:
      return g * y;
    case kExp2:
      return g * (y * std::numbers::ln2);
    case kExpm1:
      return g * (y + one);
    case kLog:
      return g / a;
    case kLog2:
      return g / (a * std::numbers::ln2);
    case kLog10:
      return g / (a * std::numbers::ln10);
    case kLog1p:
      return g / (a + one);
    case kSin:
      return g * Do(kCos, a);
    case kCos:
      return g * -Do(kSin, a);
    case kTan:
      return g * (one + y * y);
    case kAsin:
      return g * Do(kRsqrt, one - a * a);
    case kAcos:
      return g * -Do(kRsqrt, one - a * a);
    case kAtan:
      return g / (one + a * a);
    case kSinh:
      return g * Do(kCosh, a);
    case kCosh:
      return g * Do(kSinh, a);
    case kTanh:
      return g * (one - y * y);
    case kAsinh:
      return g * Do(kRsqrt, a * a + one);
    case kAcosh:
      return g * Do(kRsqrt, a * a - one);
    case kAtanh:
      return g / (one - a * a);
    case kErf:
    case kErfc:
      return g * (Do(kExp, -(a * a)) * ((op == kErf ? 2 : -2) * std::numbers::inv_sqrtpi));
    case kSigmoid:
      return g * (y * (one - y));
    default:
      return std::nullopt;
  }
}

// Likewise for y = op(a, b): what it gives to a if `first`, and else to b.
std::optional<N> OfBinary(Op op, bool first, N g, N a, N b, N y) {
  const N zero = a.Constant(0);
  switch (op) {
    case kAdd:
    case kClampMin:
    case kClampMax:
      return g;
    case kSub:
      return first ? g : -g;
    case kMul:
      return g * (first ? b : a);
    case kDiv:
      return first ? g / b : g * -(y / b);
    case kMin:
    case kMax:
      return Do(kSelect, Do(kEq, a, b), g * 0.5, g);
    case kPow: {
      if (first) {
        const N slope = b * Do(kPow, a, b - a.Constant(1));
        return g * Do(kSelect, Do(kEq, b, zero), zero, slope);
      }
      const N slope = y * Do(kLog, a);
      const N at_zero = Do(kEq, a, zero);
      return g * Do(kSelect, Do(kAnd, at_zero, Do(kLe, zero, b)), zero, slope);
    }
    case kMod:
      return first ? g : g * -Do(kFloorDiv, a, b);
    case kFmod:
      return first ? g : g * -Do(kTruncDiv, a, b);
    case kCopysign: {
      if (!first) return std::nullopt;
      const N sign = Sign(a);
      return g * (sign * Sign(y));
    }
    case kAtan2: {
      const N square = a * a;
      const N norm = square + b * b;
      const N slope = (first ? b : -a) / norm;
      return g * Do(kSelect, Do(kEq, norm, zero), zero, slope);
    }
    case kHypot:
      return g * ((first ? a : b) / y);
    default:
      return std::nullopt;
  }
}

// Where argument `i` of `node` is the one that its result is taken from.
NodeId Chosen(Graph& graph, const Node& node, size_t i) {
  const NodeId a = node.arg[0];
  const NodeId b = node.arg[1];
  switch (node.op) {
    case kSelect:
      return i == 1 ? a : graph.Apply(kNot, {a});
    case kMax:
    case kMin: {
      const bool larger_is_a = (node.op == kMax) == (i == 0);
      return graph.Apply(kNot, {graph.Apply(kLt, {larger_is_a ? a : b, larger_is_a ? b : a})});
    }
    case kClampMin:
      return i == 0 ? graph.Apply(kLe, {b, a}) : graph.Apply(kLt, {a, b});
    case kClampMax:
      return i == 0 ? graph.Apply(kLe, {a, b}) : graph.Apply(kLt, {b, a});
    default:
      return graph.Bool(true);
  }
}

std::optional<NodeId> PassedTo(Graph& graph, NodeId id, size_t i, NodeId gradient) {
  const Node node = graph[id];
  if (node.op == kCast || node.op == kSelect) {
    return graph.Cast(ComputeType(graph[node.arg[i]].dtype), gradient);
  }
  const auto n = [&](NodeId of) { return N{&graph, of}; };
  const std::optional<N> passed =
      node.args().size() == 1
          ? OfUnary(node.op, n(gradient), n(node.arg[0]), n(id))
          : OfBinary(node.op, i == 0, n(gradient), n(node.arg[0]), n(node.arg[1]), n(id));
  return passed ? std::optional(passed->id) : std::nullopt;
}

}  // namespace

Adjoint Sum(Graph& graph, Adjoint a, Adjoint b) {
  if (a.active == b.active) return {graph.Apply(kAdd, {a.value, b.value}), a.active};
  return {graph.Apply(kAdd, {a.Selected(graph), b.Selected(graph)}),
          graph.Apply(kOr, {a.active, b.active})};
}

std::optional<Adjoint> PassBack(Graph& graph, NodeId id, size_t i, Adjoint own) {
  const Node node = graph[id];
  const std::optional<NodeId> value = PassedTo(graph, id, i, own.value);
  if (!value) return std::nullopt;
  return Adjoint{*value, graph.Apply(kAnd, {own.active, Chosen(graph, node, i)})};
}

std::vector<NodeId> Gradients(Graph& graph, NodeId root, NodeId seed, std::span<const NodeId> of) {
  const std::vector<NodeId> forward = graph.Reachable({&root, 1});
  std::vector<bool> varies(graph.size());
  for (const NodeId id : of) varies[id] = true;
  for (const NodeId id : forward) {
    for (const NodeId arg : graph[id].args()) {
      if (varies[arg] && IsFloat(graph[id].dtype)) varies[id] = true;
    }
  }

  std::vector<std::optional<Adjoint>> adjoints(graph.size());
  if (varies[root])
    adjoints[root] = {graph.Cast(ComputeType(graph[root].dtype), seed), graph.Bool(true)};
  for (const NodeId id : std::views::reverse(forward)) {
    const std::optional<Adjoint> own = adjoints[id];
    const Node node = graph[id];
    for (size_t i = 0; own && i < node.args().size(); ++i) {
      if (!varies[node.arg[i]]) continue;
      const std::optional<Adjoint> passed = PassBack(graph, id, i, *own);
      if (!passed) continue;
      std::optional<Adjoint>& total = adjoints[node.arg[i]];
      total = total ? Sum(graph, *total, *passed) : *passed;
    }
  }

  std::vector<NodeId> gradients;
  gradients.reserve(of.size());
  for (const NodeId id : of) {
    gradients.push_back(adjoints[id] ? adjoints[id]->Selected(graph)
                                     : graph.Float(ComputeType(graph[id].dtype), 0));
  }
  return gradients;
}

}  // namespace kcd::expr
