// Picks the fastest of several kernels from noisy timings, on a device whose clock drifts.
//
// The candidates take turns: all of them twice, and the best five 4 times more if they are within
// 15% of the best. The fastest then meets the default in 8 groups of turns. It must win 7, and be
// 2% faster at the median.

#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "base/status.h"

namespace kcd::client {

// Runs the candidates back to back in this order, and gives the seconds that each run took.
using TimeRound = std::function<absl::StatusOr<std::vector<double>>(std::span<const size_t> order)>;

struct Selection {
  // 0 unless another candidate was clearly faster.
  size_t winner = 0;
  // The time of each candidate.
  std::vector<double> seconds;
};

// Candidate 0 is the default. The best of many noisy times is too good to be true, so the leader of
// the screening rounds must beat the default again, in a round of those two alone.
absl::StatusOr<Selection> SelectFastest(size_t candidates, const TimeRound& round);

}  // namespace kcd::client
