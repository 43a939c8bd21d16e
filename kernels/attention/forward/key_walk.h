// What the planners tell the kernels that take queries through their keys: those built on
// query_rows.cuh, and on key_walk.cuh above it.

#pragma once

#include <optional>

#include "kernels/attention/pass.h"

namespace kcd::attention {

// The results with one number for each query.
struct RowOutputs {
  std::optional<PlanTensor> lse;
  std::optional<PlanTensor> max_scores;

  void Describe(Kernel& kernel) const;
};

// What query_rows.cuh needs, but for the masks.
void DescribeQueryRows(const Pass& pass, const RowOutputs& outputs, Mods::Use use, Kernel& kernel);

void DescribeInputViews(const Problem& p, Kernel& kernel);

WorkOrder OrderOfQueryTiles(const Pass& pass, SymInt tiles_per_head);

// The shared memory for so many queries, and so many keys with their values.
int TilesBytes(const Problem& p, int queries, int keys);

// What a SeenKeys adds after such tiles.
int SeenKeysBytes(const Problem& p, int keys);

bool HasSmallRows(const Problem& p);

struct WalkShape {
  // What a kernel has in shared memory after its WalkTiles: a SeenKeys, or a tile of
  // `grad_out`.
  enum Extra { kSeenKeys, kGradOut };

  Extra extra;
  TileSize tile;
  // Of 16 queries, in each warp.
  int fragments = 1;

  // The largest that suits the problem and fits the target.
  static WalkShape Default(const Pass& pass, Extra extra);

  int threads() const { return tile.queries / (16 * fragments) * 32; }
  int SharedBytes(const Problem& p) const;
  // What key_walk.cuh needs beyond query_rows.cuh, but for its map and its order.
  void Describe(const Problem& p, Kernel& kernel) const;
};

}  // namespace kcd::attention
