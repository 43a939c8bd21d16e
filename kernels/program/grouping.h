// Decides which kernels compute a program, and what passes between them in memory.
//
// Each fold is computed once, so all its uses see one number. Anything else is computed where it is
// used, which moves no bytes, unless a lowering asks for it to be stored. Work joins an earlier
// kernel wherever it can, since that reads the inputs which they share only once.

#pragma once

#include <set>
#include <span>
#include <vector>

#include "base/status.h"
#include "kernels/program/lowering.h"

namespace kcd::program {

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
};

// Gives groups that make `outputs`, each after those whose buffers it reads. `buffers` starts with
// the inputs, and gains those that lie in the workspace, which as yet have no place there. It fails
// for a program that is past a limit.
absl::StatusOr<std::vector<Group>> GroupWork(TensorGraph& graph, std::span<const Write> outputs,
                                             const Captures& captures, Buffers& buffers);

}  // namespace kcd::program
