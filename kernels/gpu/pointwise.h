// Plans a pointwise kernel for a GPU (docs/programs.md).

#pragma once

#include "base/status.h"
#include "kernels/fused/problem.h"
#include "kernels/ir/kernel.h"

namespace kcd::gpu {

// The caller launches it, perhaps together with others.
absl::StatusOr<ir::Kernel> PlanPointwise(fused::Problem& problem, PlanBuilder& plan);

}  // namespace kcd::gpu
