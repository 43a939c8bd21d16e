// Plans a `program` request: reads it, groups its work into kernels, and places their buffers.

#pragma once

#include <functional>

#include "base/status.h"
#include "kcd/v1/request.pb.h"
#include "kernels/plan/plan_builder.h"
#include "kernels/pointwise/problem.h"

namespace kcd::program {

// `plan_kernel` adds one kernel's steps to `plan`, and is called in the order in which they run.
absl::Status PlanProgram(const v1::CompileKernelRequest& request, const Operands& operands,
                         PlanBuilder& plan,
                         const std::function<absl::Status(pointwise::Problem&)>& plan_kernel);

}  // namespace kcd::program
