// Plans a pointwise kernel or a reduction for a CPU.

#pragma once

#include "kernels/fused/problem.h"

namespace kcd::host {

absl::Status PlanForHost(fused::Problem& problem, PlanBuilder& plan);

}  // namespace kcd::host
