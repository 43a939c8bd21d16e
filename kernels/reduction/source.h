// Writes a reduction's source and its parameter.

#pragma once

#include <string>

#include "kernels/plan/parameter_struct.h"
#include "kernels/reduction/schedule.h"

namespace kcd::reduction {

// Of the kernel that ends with this pass. Without a split there is only the last.
std::string Symbol(int pass);

// `params` has the captures and `count`, and gets the other members.
std::string WriteSource(const pointwise::Body& body, const ReductionSchedule& schedule,
                        ParameterStruct& params, PlanBuilder& plan);

}  // namespace kcd::reduction
