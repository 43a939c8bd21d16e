// Turns a request into CUDA sources and a launch plan. Pure: it does no I/O, and any thread may
// call it.

#pragma once

#include "base/status.h"
#include "kcd/v1/request.pb.h"
#include "kernels/plan/planned_kernel.h"

namespace kcd {

// INVALID_ARGUMENT, with the place and the cure, for a request that is wrong or past a limit.
// It ignores `request.call`, and does not look for unknown fields.
absl::StatusOr<PlannedKernel> PlanKernel(const v1::CompileKernelRequest& request);

}  // namespace kcd
