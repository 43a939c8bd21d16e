// The kernel that joins decode.cuh's partial results, in a fixed order. A block makes one row.
//
// Needs the generated Params and constants (forward.cc).

#pragma once

#include "kernels/attention/mainloop/softmax.cuh"

namespace kcd {

constexpr int kWarps = kThreads / 32;
constexpr int kPerLane = (kValueDim + 31) / 32;

inline float WarpMax(float value) {
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, lanes));
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_combine(const __grid_constant__ Params params) {
  __shared__ float warp_outs[kWarps][kPerLane * 32];
  __shared__ float warp_sums[kWarps];
  const long long first_part = static_cast<long long>(blockIdx.x) * params.splits;
  const RowSummary* parts = params.summaries + first_part;
  const int warp = threadIdx.x / 32;
  AwaitPreviousKernel();

  RowSummary row = {-Infinity(), 0, -Infinity()};
  for (int i = Lane(); i < params.splits; i += 32) {
    row.reference = fmaxf(row.reference, parts[i].reference);
    row.max = fmaxf(row.max, parts[i].max);
  }
  row.reference = WarpMax(row.reference);
  row.max = WarpMax(row.max);

  float sum = 0;
  float out[kPerLane] = {};
#pragma unroll 4
  for (int i = warp; i < params.splits; i += kWarps) {
    const RowSummary part = parts[i];
    const float weight = part.sum == 0 ? 0 : FastExp2((part.reference - row.reference) * kLog2E);
    sum = fmaf(weight, part.sum, sum);
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const int column = min(j * 32 + Lane(), kValueDim - 1);
      const float value = params.sums[(first_part + i) * kPaddedValueDim + column];
      out[j] = fmaf(weight, weight == 0 ? 0 : value, out[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < kPerLane; ++j) warp_outs[warp][j * 32 + Lane()] = out[j];
  if (Lane() == 0) warp_sums[warp] = sum;
  __syncthreads();

  const int query = blockIdx.x % params.queries;
  const int h = blockIdx.x / params.queries % params.heads;
  const int b = blockIdx.x / params.queries / params.heads;
  for (const float warp_sum : warp_sums) row.sum += warp_sum;
  for (int column = threadIdx.x; column < kValueDim; column += kThreads) {
    float total = 0;
    for (const auto& warp_out : warp_outs) total += warp_out[column];
    params.out.Store(params.out.Row(b, h, query), column, total * row.Factor());
  }
  if (kWritesLse && threadIdx.x == 0) params.lse.At(b, h, query) = row.Lse<true>();
  if (kWritesMax && threadIdx.x == 0) params.max_scores.At(b, h, query) = row.Max();
}

}  // namespace kcd
