// Chooses and launches a forward kernel: hopper.cuh, portable.cuh, or decode.cuh with combine.cuh.

#pragma once

#include "kernels/attention/mainloop/context.h"

namespace kcd::attention {

absl::Status PlanForward(const Context& context);

}  // namespace kcd::attention
