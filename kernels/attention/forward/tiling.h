// What the forward kernels that loop over tiles of queries have in common.

#pragma once

#include <optional>

#include "kernels/attention/forward/outputs.h"

namespace kcd::attention {

struct Tiling {
  SymInt tiles;
  std::optional<TileMap> map;
  // Whether the kernel waits for one of this plan's own before it reads anything that may change.
  bool may_start_early;
};

// Adds the launches that index the sequences, if there are any. Without `tile`, all are decoded.
void LaunchIndex(const Context& context, const Outputs& outputs, std::optional<TileSize> tile);

// The order of work if each tile has one head's queries, and all of their keys.
WorkOrder PlainOrder(const Context& context, TileSize tile);

// Gives a kernel its map, its masks and its order of work.
Tiling DescribeTiles(const Context& context, TileSize tile, const WorkOrder& order, Kernel& kernel);

}  // namespace kcd::attention
