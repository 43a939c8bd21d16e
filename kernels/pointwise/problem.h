// What one fused kernel computes, and on which memory. It comes from a pointwise or reduction
// request, or from part of a program. Each target's planner goes on from here.

#pragma once

#include <deque>
#include <vector>

#include "base/status.h"
#include "kcd/v1/request.pb.h"
#include "kernels/plan/captures.h"
#include "kernels/pointwise/body.h"

namespace kcd::pointwise {

inline constexpr size_t kMaxFolds = 64;

struct Problem {
  // Of all the inputs broadcast together.
  std::vector<SymInt> sizes;
  // The dimensions, outermost first, as they lie in memory. A pointwise kernel keeps them all.
  std::vector<int> kept;
  std::vector<int> reduced;
  // Whether the innermost of all is reduced.
  bool rows_are_adjacent = false;

  // Streams point into it.
  std::deque<PlanTensor> tensors;
  // The outputs come first.
  std::vector<Stream> streams;
  Body body;
  Captures captures;

  SymInt CountOf(std::span<const int> dims) const;
  // Those of Body::position.
  std::vector<SymInt> PositionStrides(const std::vector<bool>& is_reduced) const;
  // Fills in `kept`, `reduced` and `rows_are_adjacent`, after the layouts of `like`.
  void OrderDimensions(std::span<const PlanTensor> like, const std::vector<bool>& is_reduced);
};

// Reads a pointwise or reduction request, and adds its operands to the plan. `problem` starts
// empty.
absl::Status ReadProblem(const v1::CompileKernelRequest& request, const Operands& operands,
                         PlanBuilder& plan, Problem& problem);

}  // namespace kcd::pointwise
