// The kernel that joins partial results (parts.cuh), in a fixed order. A block makes a row at a
// time.
//
// Needs the generated Params and constants (parts.cc).

#pragma once

#include "kernels/attention/forward/parts.cuh"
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

// For the whole block.
inline void Combine(const Params& params, int b, int h, int query) {
  __shared__ float warp_outs[kWarps][kPerLane * 32];
  __shared__ float warp_sums[kWarps];
  const auto [first_part, splits] = PartsOfRow(params, b, h, query);
  const RowSummary* parts = params.summaries + first_part;
  const int warp = threadIdx.x / 32;
  const int warps = blockDim.x / 32;

  RowSummary row = {-Infinity(), 0, -Infinity()};
  for (int i = Lane(); i < splits; i += 32) {
    row.reference = fmaxf(row.reference, parts[i].reference);
    row.max = fmaxf(row.max, parts[i].max);
  }
  row.reference = WarpMax(row.reference);
  row.max = WarpMax(row.max);

  float sum = 0;
  float out[kPerLane] = {};
#pragma unroll 4
  for (int i = warp; i < splits; i += warps) {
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

  const RowRange place = Sequence(params, b).Queries(h, query);
  for (int i = 0; i < warps; ++i) row.sum += warp_sums[i];
  const float fade = kHasSinks ? row.AddSink(params.sinks.At(0, h, 0)) : 1;
  for (int column = threadIdx.x; column < kValueDim; column += blockDim.x) {
    float total = 0;
    for (int i = 0; i < warps; ++i) total += warp_outs[i][column];
    params.out.Store(params.out.Row(place), column, total * (row.Factor() * fade));
  }
  if (params.lse.data != nullptr && threadIdx.x == 0) params.lse.At(place) = row.Lse<true>();
  if (kWritesMax && threadIdx.x == 0) params.max_scores.At(place) = row.Max();
}

template <class P>
void CombineOwnRows(const P& params) {
  if constexpr (kHasSequences) {
    AwaitPreviousKernel();
    const unsigned rows = *params.combined_queries.count * params.heads;
    for (unsigned row = blockIdx.x; row < rows; row += gridDim.x) {
      const auto [b, query] = params.combined_queries.pieces[row / params.heads];
      if (query < Sequence(params, b).queries()) Combine(params, b, row % params.heads, query);
      __syncthreads();
    }
  } else {
    const int query = blockIdx.x % params.queries;
    const int h = blockIdx.x / params.queries % params.heads;
    const int b = blockIdx.x / params.queries / params.heads;
    AwaitPreviousKernel();
    Combine(params, b, h, query);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_combine(const __grid_constant__ Params params) {
  CombineOwnRows(params);
}

}  // namespace kcd
