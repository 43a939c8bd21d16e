// The planner's side of query_rows.cuh and key_walk.cuh, which the forward kernels and the backward
// pass's prepare.cuh are built on.

#pragma once

#include <optional>

#include "kernels/attention/mainloop/context.h"

namespace kcd::attention {

// The results with one number for each query.
struct RowOutputs {
  std::optional<PlanTensor> lse;
  std::optional<PlanTensor> max_scores;

  void Describe(Kernel& kernel) const;
};

// Gives `kernel` the constants and parameters that query_rows.cuh needs, except for the masks.
void DescribeQueryRows(const Context& context, const RowOutputs& outputs, const Mods::Use& use,
                       Kernel& kernel);

// Gives `kernel` kHasSinks and `sinks`.
void DescribeSinks(const Problem& p, Kernel& kernel);

void DescribeInputViews(const Problem& p, Kernel& kernel);

// With sequences, `tiles_per_head` is a bound, over the whole batch. A tile may hold `packed`
// heads, which then count as one, and `splits` blocks may share it.
WorkOrder OrderOfQueryTiles(const Context& context, SymInt tiles_per_head, SymInt packed = 1,
                            SymInt splits = 1);

// The shared memory for so many queries, and so many keys with their values.
int TilesBytes(const Problem& p, int queries, int keys);

// The shared memory that a SeenKeys takes when it follows those tiles.
int SeenKeysBytes(const Problem& p, int keys);

bool HasSmallRows(const Problem& p);

struct WalkShape {
  // What a kernel has in shared memory after its WalkTiles: a SeenKeys, or a tile of
  // `grad_out`.
  enum Extra { kSeenKeys, kGradOut };

  Extra extra;
  TileSize tile;
  // The number of fragments of 16 queries in each warp.
  int fragments = 1;

  // The largest shape that suits the problem and fits the target's shared memory, or else the
  // smallest.
  static WalkShape Default(const Context& context, Extra extra);

  int threads() const { return tile.queries / (16 * fragments) * 32; }
  int SharedBytes(const Problem& p) const;
  // Gives `kernel` what key_walk.cuh needs beyond query_rows.cuh, except for the map and the order
  // of work.
  void Describe(const Problem& p, Kernel& kernel) const;
};

}  // namespace kcd::attention
