// Reverse-mode differentiation of a Graph.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/expr/graph.h"

namespace kcd::expr {

// A gradient that is `value` where `active` holds, and 0 elsewhere. The select is put off for as
// long as it can be, so that no 0 is multiplied by an infinity on the way.
struct Adjoint {
  NodeId value;
  NodeId active;

  NodeId Selected(Graph& graph) const {
    return graph.Apply(Op::kSelect, {active, value, graph.Float(graph[value].dtype, 0)});
  }
};

Adjoint Sum(Graph& graph, Adjoint a, Adjoint b);

// What `own`, the gradient of the node `id`, gives to its argument number `i`, which is a float.
// Nothing means that it is always 0.
std::optional<Adjoint> PassBack(Graph& graph, NodeId id, size_t i, Adjoint own);

// seed * d root / d node, for each float node in `of`, in ComputeType of that node's dtype. It is
// the constant 0 where `root` does not vary with the node, or is no float.
//
// Kinks and ties follow PyTorch. Unlike there, a branch that is not selected gives exactly 0, even
// if its own derivative is infinite or NaN. A cast between floats passes the gradient on unrounded.
std::vector<NodeId> Gradients(Graph& graph, NodeId root, NodeId seed, std::span<const NodeId> of);

}  // namespace kcd::expr
