// Chooses how a reduction shares its rows among threads and blocks. A row is all the elements that
// fold into one result, however they lie in memory.

#pragma once

#include <cstddef>
#include <vector>

#include "kernels/pointwise/problem.h"

namespace kcd::reduction {

inline constexpr int kFirstWithClusters = 90;

// As in walk.cuh.
enum class Form : uint8_t { kRow, kColumn, kTiled };

// The reduced dimensions come first in the row form, and last in the others.
struct ReductionSchedule : pointwise::Schedule {
  Form form = Form::kRow;
  // How many dimensions the first group has.
  size_t inner_rank = 0;
  // Whether every run has all of its elements.
  bool whole = false;

  int threads = pointwise::kThreads;
  // The threads of a block that share a row.
  int team = 1;
  // The places in the kept and in the reduced dimensions, where a run or a tile counts as one.
  SymInt breadth;
  SymInt depth;
  // A team takes `slots` places of a row in each step.
  SymInt row_steps;

  // A row is one step, and so stays in registers from pass to pass.
  bool resident = false;
  // Otherwise these streams wait in shared memory, which has room for `stash_steps`.
  std::vector<size_t> stashed;
  SymInt stash_steps;

  // The blocks that share a row: either a cluster, or a split with a kernel for each pass.
  SymInt parts = 1;
  int cluster = 1;
  bool split = false;

  int StashBytesPerStep() const;
  // The rows that a block works on.
  int RowsPerBlock() const;
};

ReductionSchedule ChooseSchedule(const pointwise::Problem& problem, PlanBuilder& plan);

}  // namespace kcd::reduction
