// The gradients of the tensors that a score mod captures.
//
// The main kernel adds each score's share with an atomic. An element of a small table takes tens of
// thousands of those, whose roundings would be the largest error of a float32 problem. So there the
// sums are float64, in the workspace, and a last kernel rounds them.

#pragma once

#include <vector>

#include "kernels/attention/mainloop/context.h"

namespace kcd::attention {

struct WideSums {
  v1::Address sums;
  v1::Address gradient;
  SymInt count;
};

// Declares each gradient that the request lists, clears its sums, and tells the mods to add to
// them. Returns those that need LaunchNarrow after the main kernel.
absl::StatusOr<std::vector<WideSums>> DeclareCapturedGradients(const Context& context);

void LaunchNarrow(const Context& context, const WideSums& wide);

}  // namespace kcd::attention
