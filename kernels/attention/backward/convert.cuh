// The backward pass's last kernel. Its first warps each write a strip of grad_query, from the sums
// that the main kernel has left to it. The others each add up 16 columns of key_parts.cuh.
//
// Needs the generated Params and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/key_parts.cuh"

namespace kcd {

inline void ConvertQueries(const Params& params, unsigned index) {
  const auto& sums = params.query_sums;
  // The latest sums come first, while they are still in the cache.
  const Strip strip = sums.StripOf(sums.owners - 1 - index / sums.strips_per_owner(),
                                   index % sums.strips_per_owner());
  const RowRange queries = QueriesOfStrip(params, strip);
  if (IsSpare(queries)) return;
  constexpr int kAtOnce = kDim % 64 == 0 ? 64 : kDim < 128 ? kDim : 16;
  sums.Convert<kAtOnce, kHeadDim>(strip, queries, params.scale, params.grad_query);
}

inline void JoinKeyParts(const Params& params, unsigned index) {
  const unsigned strip = index / (kPartColumns / 16);
  const int column = index % (kPartColumns / 16) * 16;
  float total[8] = {};
#pragma unroll 4
  for (unsigned part = 0; part < params.parts; ++part) {
    const float4* from = KeyPart(params, strip, part, column);
    const float4 terms[2] = {__ldcg(from), __ldcg(from + 32)};
#pragma unroll
    for (int i = 0; i < 8; ++i) total[i] += reinterpret_cast<const float*>(terms)[i];
  }
  const unsigned owner = strip / params.strips_of_keys;
  const unsigned heads = params.query_sums.key_heads;
  const RowRange keys =
      Sequence(params, owner / heads).Keys(owner % heads, strip % params.strips_of_keys * 16);
  if (column < kKeyColumns) {
    params.grad_key.StoreFragment(keys, column, total, {params.scale, params.scale});
  } else {
    params.grad_value.StoreFragment(keys, column - kKeyColumns, total, {1, 1});
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kHasSequences ? 8 : 0)
    attention_convert(const __grid_constant__ Params params) {
  AwaitPreviousKernel();
  const unsigned index = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  if (!kSeesAllKeys && index < params.query_warps) {
    ConvertQueries(params, index);
  } else if (!kHasSequences && index - params.query_warps < params.key_warps) {
    JoinKeyParts(params, index - params.query_warps);
  }
}

}  // namespace kcd
