// Chooses and launches a forward kernel: hopper.cuh, portable.cuh, or decode.cuh with combine.cuh.

#pragma once

#include "kernels/attention/pass.h"

namespace kcd::attention {

absl::Status PlanForward(const Pass& pass);

}  // namespace kcd::attention
