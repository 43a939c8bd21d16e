// A model of how long a kernel takes whose tiles are too few to fill the GPU, and so of how many
// blocks should share each tile's steps.

#pragma once

#include "kernels/plan/sym_int.h"

namespace kcd::attention {

struct Workload {
  SymInt tiles;
  // Those of the longest tile.
  SymInt steps;
  // How many blocks run at once.
  SymInt slots;
  // Whether the tiles take from no steps to all, as under a causal mask, rather than all alike.
  SymBool is_uneven = false;
  // So many partial results are written and read in the time of one step.
  int parts_in_step = 1;
};

// Gives 1 unless splitting saves much.
SymInt ChooseSplits(const Workload& work);

}  // namespace kcd::attention
