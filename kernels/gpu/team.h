// What the threads of a block that share a row do together. All the block's threads must take part.
//
// States are always merged in the same order, so results have the same bits at every run.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/fused/folding.h"
#include "kernels/gpu/runs.h"

namespace kcd::gpu {

class Team {
 public:
  // The threads of a team are `stride` apart. Unless that is 1, the block is one such span. All
  // these numbers are powers of two.
  Team(ir::Builder& builder, int size, int stride);

  int size() const { return size_; }
  // The thread's place in its team, and the team's in the block.
  Value Member() const;
  Value Number() const;

  // Leaves each member with the merge of all members' states. In a loop, `trip` counts the trips.
  void Join(std::span<const fused::States> all, Value trip);

  // Each member has `count` sums in `totals`. This replaces them by the sums of the members before
  // it, or with `from_end` of those after it, and writes those of the whole team to `wholes`.
  void Scan(ir::Array totals, ir::Array wholes, DType dtype, int count, bool from_end);

  // Merges among the lanes that are `stride` apart in each group of `span`.
  static fused::State JoinLanes(ir::Builder& builder, const fused::Folding& folding,
                                fused::State state, int stride, int span);

 private:
  void JoinWarpsOfRow(std::span<const fused::States> all, Value trip);
  void JoinWarpsOfColumns(const fused::States& states);
  // Shared memory that serves one use at a time, which ends in a barrier.
  ir::Array Scratch(DType dtype, int byte_offset);

  ir::Builder& b_;
  int size_;
  int stride_;
  int threads_;
  std::optional<int> scratch_;
};

// Joins the states of a cluster's blocks, each of which is one team. It serves once.
class Cluster {
 public:
  // Opens its mailbox. The kernel must then announce and await its mailboxes before any Join.
  Cluster(ir::Builder& builder, std::span<const DType> scalars);

  // `all` has the scalars that it was opened for, and one state each.
  void Join(std::span<const fused::States> all) const;

 private:
  ir::Builder& b_;
  int blocks_;
  ir::Array mailbox_;
  std::vector<ir::Array> letters_;
};

}  // namespace kcd::gpu
