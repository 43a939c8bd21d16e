// Runs the blocks of a GPU kernel on the CPU, one after another, with its barriers and shuffles.

#pragma once

#include <functional>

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

// Runs the thread that the machine is at.
using ThreadBody = std::function<void(Machine&)>;

// Each thread runs for as long as it can before the next has a turn, so a missing barrier shows.
// It fails if threads wait for one that never comes.
absl::Status Simulate(const ThreadBody& body, const Grid& grid);

}  // namespace kcd::test
