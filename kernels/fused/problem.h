// What one fused kernel computes, and on which memory. It comes from a pointwise or reduction
// request, or from part of a program. Each target's planner goes on from here, and changes it.

#pragma once

#include <deque>
#include <vector>

#include "kernels/fused/body.h"
#include "kernels/plan/captures.h"

namespace kcd::fused {

inline constexpr size_t kMaxFolds = 64;
// A GPU's block can keep a row of this length in its registers, whatever the code.
inline constexpr int64_t kLongestResidentRow = 8192;

// About how many registers a thread takes for so many elements of a row with column sums, where an
// element's inputs have `input_bytes`. Every other element keeps a float from pass to pass.
constexpr int RegistersToCross(int elements, int input_bytes, int sums) {
  return 40 + elements * (input_bytes + 4 * sums + 2) / 4;
}
// Up to this many, the spills of a thread that has 128 are few.
inline constexpr int kMostRegistersToCross = 144;

// A narrower matrix would leave most of a tile idle.
inline constexpr int kLeastTiledSize = 16;

struct Problem {
  // Of all the inputs broadcast together.
  std::vector<SymInt> sizes;
  std::vector<bool> is_reduced;
  // The dimensions, outermost first, as they lie in memory. Those of a scan keep their own order.
  std::vector<int> order;

  // Streams point into it.
  std::deque<PlanTensor> tensors;
  Body body;
  Captures captures;

  // The planner sets these if there are column sums: how many parts each has, and for each where
  // its first part starts in the workspace. The others follow with no gaps.
  SymInt parts;
  std::vector<SymInt> part_offsets;

  // Each in `order`. A pointwise kernel keeps them all.
  std::vector<int> Kept() const { return InOrder(false); }
  std::vector<int> Reduced() const { return InOrder(true); }
  std::vector<int> InOrder(bool reduced) const;
  // Whether the innermost dimension of all is reduced.
  bool RowsAreAdjacent() const;
  // If some large operands lie along the rows and others across them, the kept dimension along
  // which those are contiguous. Otherwise -1. It goes by the example.
  int DimensionAcrossRows() const;
  SymInt CountOf(std::span<const int> dims) const;
  // Those of Body::position.
  std::vector<SymInt> PositionStrides() const;
};

}  // namespace kcd::fused
