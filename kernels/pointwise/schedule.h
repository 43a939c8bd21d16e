// Chooses how a pointwise kernel walks memory. It knows nothing of what the kernel computes.

#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/plan/plan_builder.h"

namespace kcd::pointwise {

// As in the device headers.
inline constexpr int kThreads = 256;
inline constexpr int kVectorBytes = 16;
inline constexpr int kTile = 64;
inline constexpr int kTileElements = kTile * kTile / kThreads;
enum class Access : uint8_t { kVector, kUnaligned, kBroadcast, kStrided };

// Counts and offsets below this fit an int32, with room for a block to overshoot.
inline constexpr int64_t kSmallLimit = (int64_t{1} << 31) - (1 << 16);

// For all of a thread's elements together. Past this, compile time grows faster than the code does.
inline constexpr size_t kMostInstructions = 2048;

// Something that has a place for each element of the result.
struct Stream {
  // Null for a coordinate.
  const PlanTensor* tensor = nullptr;
  bool written = false;
  // An output with one element for each row of a reduction.
  bool reduced = false;
  // An input of lower rank than the result, so that most of its loads come from a cache.
  bool shared = false;
  std::vector<SymInt> strides;

  // Along dimension 1 if `transposed`, and else along dimension 0.
  Access access = Access::kStrided;
  bool transposed = false;
};

struct Schedule {
  // After merging, innermost first. There is at least one, and the streams' strides match.
  std::vector<SymInt> sizes;
  std::vector<Stream> streams;

  // Whether counts and offsets are 32 bits.
  bool small = false;
  bool tiled = false;
  // Each thread takes `slots` runs of `width` elements.
  int width = 1;
  int slots = 1;
  // The walk's steps in each dimension.
  std::vector<SymInt> steps;
  SymInt blocks;
};

// The choices that pointwise kernels and reductions share. Each fills in part of a Schedule, and
// guards what it relies on. They are made in this order.
class ScheduleBuilder {
 public:
  // Where `empty` holds, the kernel does nothing, and so any variant serves.
  ScheduleBuilder(Schedule& schedule, std::span<const SymInt> sizes, std::vector<Stream> streams,
                  SymBool empty, PlanBuilder& plan);

  // The example's answer, with a guard that launches agree. It guards a "no" too, or a slow variant
  // would go on to serve layouts that have a fast one.
  bool Holds(SymBool condition);

  // Appends the dimensions in `order`, outermost first, as the one or more that they merge to.
  void Merge(std::span<const int> order);
  void ChooseWidth(int most_elements);
  // Among the first `rank` dimensions.
  void ChooseTiles(size_t rank);
  void ChooseAccesses();

 private:
  SymBool IsAdjacent(const Stream& stream, size_t dim) const;
  SymBool RunsAreAligned(const Stream& stream, size_t dim, int width) const;
  Access ChooseAccess(const Stream& stream);

  Schedule& s_;
  std::span<const SymInt> sizes_;
  // Each stream's strides before merging.
  std::vector<std::vector<SymInt>> given_;
  SymBool empty_;
  PlanBuilder& plan_;
};

// 0 for a coordinate.
int ElementBytes(const Stream& stream);
// For a stream of a Schedule, what each element of a run adds to the bytes that it moves. That is 0
// for an input which at every launch has one element for the whole run.
int LaneBytes(const Stream& stream);

// Whether every coordinate is below kSmallLimit.
bool HasSmallCount(std::span<const SymInt> sizes);

// `order` lists the dimensions of `sizes` and of the streams' strides, outermost first.
// `instructions` is the size of one element's code, which is repeated for each element of a thread.
Schedule ChooseSchedule(std::span<const SymInt> sizes, std::span<const int> order,
                        std::vector<Stream> streams, size_t instructions, PlanBuilder& plan);

void AddSettings(const Schedule& schedule, PlanBuilder& plan);

}  // namespace kcd::pointwise
