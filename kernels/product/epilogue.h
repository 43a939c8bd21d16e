// The pointwise work on one tile of products, which lies in shared memory.

#pragma once

#include "kernels/fused/problem.h"
#include "kernels/ir/kernel.h"

namespace kcd::product {

inline constexpr int kTileRows = 128;
inline constexpr int kThreads = 384;

// The elements from one row of the tile to the next.
constexpr int ResultPitch(int tile_columns) { return tile_columns + 8; }

struct Epilogue {
  // One step of one warp. Its arguments are the tile's batch entry, its row and its column
  // among the tiles, and the step.
  ir::Kernel kernel;
  int steps = 0;
  // An estimate, for a warp that has a scheduler to itself.
  int cycles_of_step = 0;
};

// Where the problem takes two products, the tile holds alternate runs of `run` columns of each.
Epilogue PlanEpilogue(fused::Problem& problem, int tile_columns, int run, PlanBuilder& plan);

}  // namespace kcd::product
