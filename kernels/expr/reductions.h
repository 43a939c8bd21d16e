// The functions that reduce, built from a few folds that a kernel supplies.

#pragma once

#include <span>
#include <string_view>

#include "kernels/expr/functions.h"

namespace kcd::expr {

std::span<const std::string_view> ReductionNames();
bool IsReduction(std::string_view name);
// Whether the reduction of this name adds up its row.
bool IsSum(std::string_view name);

// Fails in `builder` if the arguments do not suit the reduction.
TypedNode CallReduction(EagerBuilder& builder, const Scope::Reducer& reducer, std::string_view name,
                        std::span<const Argument> args);

// The fold of a few nodes, in order, as plain operations. It must not be a product of floats.
NodeId FoldInLine(Graph& graph, Fold kind, std::span<const NodeId> terms);

}  // namespace kcd::expr
