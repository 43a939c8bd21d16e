// The kernel that rounds the float64 sums of a captured tensor's gradient.
//
// Needs the generated Params and constants (captured_gradients.cc).

#pragma once

namespace kcd {

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_narrow(const __grid_constant__ Params params) {
  const long long index = static_cast<long long>(blockIdx.x) * kThreads + threadIdx.x;
  if (index < params.count) params.gradient[index] = static_cast<float>(params.sums[index]);
}

}  // namespace kcd
