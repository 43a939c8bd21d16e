// Reads a pointwise or reduction request, which is a program of one kernel. Unlike any other, it
// may work in place, and broadcasts sizes of 1 that only a launch knows.

#pragma once

#include "base/status.h"
#include "kcd/v1/request.pb.h"
#include "kernels/fused/problem.h"

namespace kcd::fused {

// Adds the request's operands to the plan. `problem` starts empty.
absl::Status ReadProblem(const v1::CompileKernelRequest& request, const Operands& operands,
                         PlanBuilder& plan, Problem& problem);

}  // namespace kcd::fused
