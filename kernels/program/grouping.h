// Decides which kernels compute a program, and what passes between them in memory.
//
// Work joins the earlier kernel with which that saves the most bytes. What is not stored from the
// start (storing.h) is computed where it is used, unless a lowering asks for it to be stored. A
// matrix product starts in a kernel of its own, and in the end moves to one that uses it.

#pragma once

#include <set>
#include <span>
#include <vector>

#include "base/status.h"
#include "kernels/program/lowering.h"

namespace kcd::program {

// What the target's kernels can do.
struct Abilities {
  // Rows up to this length can have column sums beside their folds, and scans from both ends.
  int64_t longest_resident_row = 0;
  // Scatters add in an order that never changes.
  bool scatters_in_order = false;
  // There is a kernel for a Multiplied, with pointwise work as its epilogue.
  bool multiplies = false;
};

struct Group {
  Work work;
  // Together they are the whole of the work's shape.
  std::vector<Frame> frames;
  // As Lowering::reads.
  std::set<NodeId> reads;
  // The variables that it computes where it uses them.
  std::set<NodeId> computes;
  // The most that any frame has.
  size_t streams = 0;
  // Its folds are sums, of which another group leaves the parts.
  bool adds_parts = false;
  // It needs only groups of lower levels.
  int level = 0;
};

// The frames of one launch, which have the same axes.
using Launch = std::vector<const Frame*>;
std::vector<Launch> LaunchesOf(const Group& group);

// Gives groups that make `outputs`, level by level. `buffers` starts with
// the inputs, and gains those that lie in the workspace, which as yet have no place there. It fails
// for a program that is past a limit.
absl::StatusOr<std::vector<Group>> GroupWork(TensorGraph& graph, std::span<const Write> outputs,
                                             const Captures& captures, Abilities abilities,
                                             Buffers& buffers, PlanBuilder& plan);

}  // namespace kcd::program
