#include "kernels/attention/forward/tiling.h"

#include "kernels/attention/forward/decode.h"

namespace kcd::attention {

void LaunchIndex(const Context& context, const Outputs& outputs, std::optional<TileSize> tile) {
  if (context.index == nullptr) return;
  if (tile) context.index->CutQueries(tile->queries, true);
  for (const auto& result : {std::optional(outputs.out), outputs.lse, outputs.max_scores}) {
    if (result) context.index->FillQueryRows(*result);
  }
  context.index->Launch();
}

WorkOrder PlainOrder(const Context& context, TileSize tile) {
  return OrderOfQueryTiles(context, context.index != nullptr
                                        ? context.index->query_pieces()->capacity
                                        : CeilDiv(context.problem.queries, tile.queries));
}

Tiling DescribeTiles(const Context& context, TileSize tile, const WorkOrder& order,
                     Kernel& kernel) {
  const Problem& p = context.problem;
  const SequenceIndex* index = context.index;
  const std::optional<TileMap> map = context.masking.Map(tile, false);
  context.masking.DescribeMasks(kernel, map, true);
  context.DescribeQueryPieces(kernel);
  kernel.Flag("kMapped", map.has_value());
  Describe(kernel, "map", map);
  kernel.Order(order);
  // There is no tile if every sequence is decoded.
  const bool decodes = index != nullptr && index->splits();
  const SymInt tiles = Select(p.queries <= (decodes ? kMostQueriesToDecode : 0), 0, order.tiles());
  return {tiles, map, map || index != nullptr};
}

}  // namespace kcd::attention
