// What a thread of a reduction does with the runs of one step: it folds, scans and sums them.

#pragma once

#include "kernels/gpu/row_walk.h"

namespace kcd::gpu {

// Adds the elements to the states of the thread's rows. With `skips`, a run that does not exist
// costs nothing. Without, it is computed all the same, so that later code can share its values.
void FoldRuns(fused::KernelBuilder& builder, const RowWalk& walk, const Runs& runs,
              std::span<const fused::States> all, bool skips);

// Scans the elements among the team, and binds the scan's result in `runs`. `carries` has the sum
// of what came before in each of the thread's rows, and gains that of this step.
void ScanRuns(fused::KernelBuilder& builder, const RowWalk& walk, Team& team, Runs& runs,
              const fused::States& carries);

// Adds each element to a state of its own.
void SumColumns(const Runs& runs, std::span<const fused::States> all);

}  // namespace kcd::gpu
