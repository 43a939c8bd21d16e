// Chooses and launches the backward kernels: prepare.cuh, hopper.cuh or portable.cuh, convert.cuh.

#pragma once

#include "kernels/attention/mainloop/context.h"

namespace kcd::attention {

absl::Status PlanBackward(const Context& context);

}  // namespace kcd::attention
