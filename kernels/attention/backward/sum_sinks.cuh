// The kernel that adds up the sinks' gradients, which prepare.cuh left for each strip of 16
// queries. A block takes one head, and the order of its sum is fixed.
//
// Needs the generated Params and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/places.cuh"

namespace kcd {

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_sum_sinks(const __grid_constant__ Params params) {
  __shared__ double warp_sums[kThreads / 32];
  double sum = 0;
  for (int b = threadIdx.x / 32; b < params.batch; b += kThreads / 32) {
    const int queries = Sequence(params, b).queries();
    for (int query = Lane() * 16; query < queries; query += 32 * 16) {
      sum += params.sink_gradients[RowOfSums(params, b, blockIdx.x, query) / 16];
    }
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
  if (Lane() == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kThreads / 32; ++warp) sum += warp_sums[warp];
  params.grad_sinks.At(0, blockIdx.x, 0) = static_cast<float>(sum);
}

}  // namespace kcd
