// The forward pass's results, and the slices in which it makes a wide `out`.

#pragma once

#include <vector>

#include "kernels/attention/mainloop/key_walk.h"

namespace kcd::attention {

struct Outputs : RowOutputs {
  PlanTensor out;
};

absl::StatusOr<Outputs> DeclareOutputs(const Context& context);

// A problem with only some of the columns of `value` and `out`.
struct Slice {
  Problem problem;
  Outputs outputs;

  // The slice must outlive the result.
  Context Within(const Context& whole) const;
};

// One slice, or two if a warp could not hold a whole row of `out`. The first is the widest. A
// kernel that takes slices computes the scores once for each.
std::vector<Slice> SliceValues(const Problem& problem, const Outputs& outputs);

}  // namespace kcd::attention
