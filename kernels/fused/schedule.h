// Chooses how a kernel walks memory: the choices that pointwise kernels, reductions and the host
// share.

#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "kernels/fused/problem.h"

namespace kcd::fused {

inline constexpr int kVectorBytes = 16;
// The side of the largest square in which a transposed operand is turned.
inline constexpr int kLargestTile = 64;

// Counts and offsets below this fit an int32, with room for a block to overshoot.
inline constexpr int64_t kSmallLimit = (int64_t{1} << 31) - (1 << 16);

// For all of a thread's elements together. Past this, compile time grows faster than the code does.
inline constexpr size_t kMostInstructions = 2048;

struct Schedule {
  // After merging, innermost first. There is at least one, and the streams' strides match.
  std::vector<SymInt> sizes;
  // Whether counts and offsets are 32 bits.
  bool small = false;
  // Whether some stream is transposed: contiguous along `tile_dim`, and not along dimension 0.
  bool tiled = false;
  size_t tile_dim = 1;
  // The side of a square.
  int tile = kLargestTile;

  // A run is this many neighbours along dimension 0. It has all of them, or none.
  int width = 1;
  // The same along `tile_dim`, for the transposed streams.
  int crosswise_width = 1;
  // If set, runs do not cover dimension 0. They start where this stream is aligned, and the
  // elements before and after them, the strays, are taken one by one.
  std::optional<size_t> aligned_to;
  // If not empty, `sizes` is the product of these, and runs go on from one row to the next.
  std::vector<SymInt> unflattened;

  int WidthOf(const Stream& stream) const { return stream.transposed ? crosswise_width : width; }
  DType IndexType() const { return small ? DType::kInt32 : DType::kInt64; }
};

// What a kernel can do about a dimension 0 that is not made of whole, aligned runs.
enum class Ragged : uint8_t { kNarrow, kStrays, kStraysOrFlatten };

// Each choice fills in part of a Schedule and of the problem's streams, and guards what it relies
// on. They are made in this order.
class ScheduleBuilder {
 public:
  ScheduleBuilder(Schedule& schedule, Problem& problem, PlanBuilder& plan);

  // The example's answer, with a guard that launches agree. It guards a "no" too, or a slow variant
  // would go on to serve layouts that have a fast one. A launch with no rows passes any.
  bool Holds(SymBool condition);

  // Appends the dimensions in `order`, outermost first, as the one or more that they merge to.
  void Merge(std::span<const int> order);
  // The reduced dimensions are those from `first` up to `end`.
  void FindInputsOfRows(size_t first, size_t end);
  // Among the dimensions from `first` up to `end`, and of outputs too if `of_outputs`.
  void ChooseTiles(size_t first, size_t end, bool of_outputs);
  // Also finds the interleaved streams, and chooses each stream's access.
  void ChooseWidth(int most_elements, Ragged ragged);

  // For a schedule that chooses accesses by itself.
  void FindInterleaved();
  bool ShiftVaries(const Stream& stream);

 private:
  // The streams whose alignment the width must suit.
  std::vector<size_t> Deciders();
  SymBool IsAdjacent(const Stream& stream, size_t dim) const;
  SymBool RunsAreAligned(const Stream& stream, size_t dim) const;
  SymBool AreVectors(std::span<const size_t> streams) const;
  bool TryStrays(std::span<const size_t> deciders);
  bool TryFlattening(std::span<const size_t> deciders);
  Access ChooseAccess(const Stream& stream);

  Schedule& s_;
  const Problem& problem_;
  std::vector<Stream>& streams_;
  // Each stream's strides before merging.
  std::vector<std::vector<SymInt>> given_;
  SymBool empty_;
  PlanBuilder& plan_;
};

// The bytes of each access that moves a run of `width` of an interleaved stream.
int AccessBytes(const Stream& stream, int width);

// Whether every coordinate is below kSmallLimit.
bool HasSmallCount(std::span<const SymInt> sizes);

void AddSettings(const Schedule& schedule, std::span<const Stream> streams, PlanBuilder& plan);

}  // namespace kcd::fused
