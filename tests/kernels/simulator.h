// Runs the blocks of a GPU kernel on the CPU, one after another, with its barriers and shuffles.

#pragma once

#include "base/status.h"
#include "tests/kernels/machine.h"

namespace kcd::test {

struct Grid {
  Dim3 blocks;
  unsigned threads = 0;
  // The blocks before this one in x are left out.
  unsigned first = 0;
  // Whether the threads may wait for each other, which makes them slower to run.
  bool cooperative = false;
};

// Each thread runs for as long as it can before the next has a turn, so a missing barrier shows.
// It fails if threads wait for one that never comes.
absl::Status Simulate(Entry entry, const void* params, const Grid& grid);

}  // namespace kcd::test
