// Plans a reduction for a GPU (docs/programs.md).

#pragma once

#include "base/status.h"
#include "kernels/fused/problem.h"

namespace kcd::gpu {

absl::Status PlanReduction(fused::Problem& problem, PlanBuilder& plan);

}  // namespace kcd::gpu
