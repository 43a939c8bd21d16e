// Chooses the tiles of the backward pass's main kernel, and what it keeps in registers and in
// shared memory.

#pragma once

#include "kernels/attention/mainloop/context.h"

namespace kcd::attention {

// Each query takes half of a QueryTerms, and one shift.
inline constexpr int kTermsBytes = 8;
inline constexpr int kShiftBytes = 4;
// A multiple of every kernel's tile of queries.
inline constexpr int kQueryPadding = 64;

// hopper.cuh explains each constant that has one of these names.
struct Shape {
  bool hopper = false;
  // The head dims, as the kernel pads them.
  int key_columns = 0;
  int value_columns = 0;
  // That of the sums of dQ.
  int dim = 0;
  TileSize tile;
  int threads = 0;
  int shared_bytes = 0;
  // The width of a warp's piece of dQ.
  int sum_columns = 0;
  bool weighs_first = false;
  bool rounds_weights = false;

  // The rest are for Hopper.
  int more_columns = 0;
  int stages = 2;
  int key_stages = 2;
  int staging_columns = 128;
  bool sums_apart = false;
  bool stages_sums = false;
  bool holds_keys = false;
  std::optional<PlanTensor> table;

  void Describe(Kernel& kernel) const;
};

// It may add the launch that copies the score mod's table.
Shape HopperShape(const Context& context);
// The smallest, if none fits the target.
Shape PortableShape(const Context& context);

}  // namespace kcd::attention
