// What one fused kernel computes, and on which memory. It comes from a pointwise or reduction
// request, or from part of a program. Each target's planner goes on from here, and changes it.

#pragma once

#include <array>
#include <deque>
#include <optional>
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

// Two runs of a product's columns share a tile if this is a multiple of their length.
inline constexpr int kLongestShortRun = 128;

// Matrix products whose elements a kernel's body takes, and which that kernel computes.
struct Products {
  // Each operand is [batch, rows or columns, terms], and suits TMA. A batch's stride may be 0.
  PlanTensor left;
  // One for each of `nodes`.
  std::vector<PlanTensor> rights;
  // One or two variables of the body, of the operands' dtype.
  std::vector<NodeId> nodes;
  // Where the two are of one product, they take alternate runs of so many of its columns: its two
  // halves, or a multiple of 8 that divides kLongestShortRun or is a multiple of that.
  std::optional<SymInt> run;
  // The problem's dimensions that make up the batch, the rows and the columns, outermost first.
  std::array<std::vector<int>, 3> dims;
};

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
  // Only a pointwise problem has any.
  std::optional<Products> products;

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
