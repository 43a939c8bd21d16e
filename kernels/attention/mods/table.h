// A score mod's look-up of one element for each score, as in `bias[0, h, q_idx, kv_idx]`. Hopper's
// kernels load such a table in tiles, along with their other operands (table_tile.cuh).

#pragma once

#include <array>
#include <map>
#include <optional>
#include <span>

#include "kernels/attention/common/problem.h"
#include "kernels/expr/graph.h"

namespace kcd::attention {

struct Table {
  expr::NodeId load;
  // It has 16-bit floats, and four dimensions, of which the last two are the queries and the keys.
  PlanTensor tensor;
  // The indices in the first two, which depend on at most `b` and `h`.
  std::array<expr::NodeId, 2> head;
  // For the clamped form of each of the other two, the index itself. They are equal at every score.
  std::map<expr::NodeId, expr::NodeId> in_range;

  // The first such look-up that `score` is computed from. It guards that the table covers `extent`.
  static std::optional<Table> Find(expr::Graph& graph, expr::NodeId score,
                                   std::span<const PlanTensor> tensors, const Extent& extent);

  // The tensor, if TMA can read it, and else a copy that it can, whose launch this adds. Nothing if
  // the copy would cost more than it saves.
  std::optional<PlanTensor> ForTiles(const Extent& extent, PlanBuilder& plan) const;
};

}  // namespace kcd::attention
