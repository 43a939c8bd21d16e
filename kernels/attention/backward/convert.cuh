// The backward pass's last kernel: it writes grad_query from the sums that the main kernel has left
// to it. A warp takes one strip.
//
// Needs the generated Params and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/places.cuh"

namespace kcd {

extern "C" __global__ void __launch_bounds__(kThreads, kHasSequences ? 8 : 0)
    attention_convert(const __grid_constant__ Params params) {
  const auto& sums = params.query_sums;
  const unsigned index = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  // The latest sums come first, while they are still in the cache.
  const Strip strip = sums.StripOf(sums.owners - 1 - index / sums.strips_per_owner(),
                                   index % sums.strips_per_owner());
  const RowRange queries = QueriesOfStrip(params, strip);
  if (IsSpare(queries)) return;
  sums.Convert<kDim % 64 == 0 ? 64 : 16, kHeadDim>(strip, queries, params.scale, params.grad_query);
}

}  // namespace kcd
