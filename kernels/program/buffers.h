// Lays out the values that a program stores.

#pragma once

#include <set>
#include <span>
#include <vector>

#include "kernels/program/lowering.h"

namespace kcd::program {

// Gives the node a dense buffer in the workspace, in the order of what it comes from.
void AddBuffer(TensorGraph& graph, NodeId node, Buffers& buffers);

// Gives the operands of the matrix products among `nodes` buffers that suit their kernel. An output
// that only holds a product or an operand becomes its buffer, and is taken out of `outputs`. The
// result is the nodes of those.
std::set<NodeId> PlaceProducts(TensorGraph& graph, std::span<const NodeId> nodes,
                               const Captures& captures, std::vector<Write>& outputs,
                               Buffers& buffers, PlanBuilder& plan);

}  // namespace kcd::program
