// Runs a request that has no target on the first GPU, through the user's daemon, with tensors that
// are on the host.

#pragma once

#include "tests/kernels/host_kernel.h"

namespace kcd::test {

// Gives `tensors` and the new outputs. Each input keeps its strides and its alignment.
absl::StatusOr<HostTensors> RunOnGpu(v1::CompileKernelRequest request, HostTensors tensors);

}  // namespace kcd::test
