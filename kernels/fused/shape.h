// The shape and layout of a result, from those of the tensors that broadcast to it.

#pragma once

#include <span>
#include <vector>

#include "base/status.h"
#include "kernels/plan/plan_builder.h"

namespace kcd::fused {

// Guards only that the tensors do broadcast, not which of their sizes are 1.
absl::StatusOr<std::vector<SymInt>> BroadcastSizes(std::span<const PlanTensor> tensors,
                                                   PlanBuilder& plan);

// A stride for each of the result's `rank` dimensions, which is 0 where the tensor is broadcast.
std::vector<SymInt> BroadcastStrides(const PlanTensor& tensor, int rank);

// The result's dimensions, outermost first, as they lie in the examples of `tensors`. As in
// PyTorch, the first tensor that tells two dimensions apart decides their order.
std::vector<int> DimensionOrder(std::span<const PlanTensor> tensors, int rank);

}  // namespace kcd::fused
