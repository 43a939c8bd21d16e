// How a block takes a square of dimension 0 and Schedule::tile_dim, in which it turns the operands
// that are transposed.

#pragma once

#include <map>
#include <span>

#include "kernels/gpu/runs.h"

namespace kcd::gpu {

// A thread's elements in a square of that side.
constexpr int ElementsOfTile(int side) { return side * side / kThreads; }
inline constexpr int kFewestOfTile = ElementsOfTile(fused::kLargestTile / 2);

// Sets the side of a tiled schedule's squares. A thread's code may repeat for `most_elements`, and
// each takes `instructions`.
void ChooseTileSide(fused::Schedule& schedule, fused::ScheduleBuilder& builder, int most_elements,
                    size_t instructions, PlanBuilder& plan);

// `square` has the square's numbers in its two dimensions, and the coordinates in the others.
Runs TileRuns(fused::KernelBuilder& builder, const fused::Schedule& schedule, const Values& square);

// Its methods take the runs that TileRuns gives for `square`. The block must synchronise before it
// takes another square.
class Transposer {
 public:
  Transposer(fused::KernelBuilder& builder, const fused::Schedule& schedule);

  // Loads those of `streams` that are transposed.
  void Load(std::span<const size_t> streams, const Values& square, Runs& runs) const;
  // As Runs::Write, with the body's faults, for outputs that may be transposed.
  void Write(std::vector<size_t> outputs, const Values& square, const Runs& runs) const;

 private:
  // An element's place in shared memory, for runs along dimension 0 or `crosswise` to it.
  ir::Place PlaceOf(size_t stream, bool crosswise, Value slot, Value lane) const;

  fused::KernelBuilder& b_;
  const fused::Schedule& s_;
  std::map<size_t, ir::Array> tiles_;
};

}  // namespace kcd::gpu
