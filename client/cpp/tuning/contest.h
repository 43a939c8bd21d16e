// Picks the fastest of several kernels from noisy timings, on a device whose clock drifts.

#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "base/status.h"

namespace kcd::client {

// Runs the entrants back to back in this order, and gives the seconds that each turn took.
using Round = std::function<absl::StatusOr<std::vector<double>>(std::span<const size_t> order)>;

struct Standings {
  // 0 unless another entrant was clearly faster.
  size_t winner = 0;
  // For each entrant.
  std::vector<double> seconds;
};

// Entrant 0 is the default. The best of many noisy times is too good to be true, so the leader of
// the heats must beat the default again, in turns of the two alone.
absl::StatusOr<Standings> HoldContest(size_t entrants, const Round& round);

}  // namespace kcd::client
