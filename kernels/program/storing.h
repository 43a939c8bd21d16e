// Decides which of a program's values are computed once, into memory, whatever kernels use them.
//
// Computing a value where it is used moves no bytes, so that is the rule. A fold is computed once,
// so that all its uses see one number, unless it is short enough to be plain operations.
//
// A value is also stored if it comes of over 16 folds or of views nested 48 deep, so that a long
// chain costs in step with its length, or if it has a long operation, such as sin, that a million
// elements use 4 times over.

#pragma once

#include <set>
#include <span>
#include <vector>

#include "kernels/program/tensor_graph.h"

namespace kcd::program {

// For both, `nodes` are all that the outputs need, in order.
// What the operands of matrix products are views of, other than inputs. All of it is stored.
std::set<NodeId> ComputedOperands(TensorGraph& graph, std::span<const NodeId> nodes);
std::vector<NodeId> FirstStored(TensorGraph& graph, std::span<const NodeId> nodes);

}  // namespace kcd::program
