// Writes the struct MaskBounds, which bounds a mask mod over a tile with interval.cuh.
//
// The mod's terms are its integers and bools that depend on the query alone, or on the key alone.
// A kernel finds their least and greatest values over a tile, and `Over` carries those through the
// rest. Whatever has no rule here, or lies deep in a long mask, is bounded by its range at compile
// time.
//
//   static void RowTerms(row, long long* terms);       and ColumnTerms
//   static Result Over(captures, head, const Interval* rows, const Interval* columns);

#pragma once

#include <string>

#include "kernels/attention/mods/staged.h"
#include "kernels/expr/typed_node.h"

namespace kcd::attention {

// `staged` must have the mask's node and its faults as roots.
std::string MaskBoundsText(const expr::Graph& graph, const StagedMod& staged,
                           const expr::TypedNode& mask);

}  // namespace kcd::attention
