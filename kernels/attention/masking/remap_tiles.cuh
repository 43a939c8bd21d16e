// The kernel that makes a map, by query or by key, from one by query whose tiles may have other
// sizes. A warp makes one word.
//
// Needs the generated Params and kThreads.

#pragma once

#include "kernels/attention/masking/remapping.cuh"

namespace kcd {

extern "C" __global__ void __launch_bounds__(kThreads)
    remap_tiles(const __grid_constant__ Params params) {
  StartNextKernel();
  AwaitPreviousKernel();
  const long long index = static_cast<long long>(blockIdx.x) * (kThreads / 32) + threadIdx.x / 32;
  if (index >= static_cast<long long>(params.all_lines) * params.words) return;
  const int tile = index % params.words * 32 + Lane();
  const int any_line = index / params.words;
  const int line = any_line % params.lines;
  const int h = any_line / params.lines % params.heads;
  const int b = any_line / params.lines / params.heads;

  const MapWord word =
      params.remapping.Word(b, h, params.by_key ? tile : line, params.by_key ? line : tile);
  if (Lane() == 0) params.map[index] = word;
}

}  // namespace kcd
