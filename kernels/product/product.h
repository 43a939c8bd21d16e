// Plans the kernel of matrix products and the pointwise work on their elements (hopper.cuh).

#pragma once

#include "base/status.h"
#include "kernels/fused/problem.h"

namespace kcd::product {

// Whether the target has such a kernel.
inline bool Serves(const Target& target) { return target.sm == 90 && target.exact; }

// The problem must have products.
absl::Status PlanProduct(fused::Problem& problem, PlanBuilder& plan);

}  // namespace kcd::product
