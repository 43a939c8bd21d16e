// The masks that keep a band of diagonals: causal ones, however they are aligned, and sliding
// windows. Kernels take the band as a parameter (band.cuh), so all such masks share their modules.

#pragma once

#include <functional>
#include <optional>

#include "kernels/expr/graph.h"
#include "kernels/plan/sym_int.h"

namespace kcd::attention {

// It keeps the positions where first <= kv_idx - q_idx < end. Both are within 2^30 of 0.
struct Band {
  SymInt first;
  SymInt end;

  // Nothing unless `mask` is such a band, for any values of the scalars. `scalar` gives the value
  // at launch of a kScalar that is an integer.
  static std::optional<Band> Find(const expr::Graph& graph, expr::NodeId mask,
                                  const std::function<SymInt(const expr::Node&)>& scalar);
};

}  // namespace kcd::attention
