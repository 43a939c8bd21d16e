// The kernel that turns the caller's block lists into a map with one tile for each block. A warp
// makes one line. An entry that is out of range is reported, and makes the line faulty.
//
// Needs the generated Params and kThreads.

#pragma once

#include "kernels/device/warp.cuh"

namespace kcd {

extern "C" __global__ void __launch_bounds__(kThreads)
    read_lists(const __grid_constant__ Params params) {
  StartNextKernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.work_counter = 0;
  const int index = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  if (index >= params.all_lines) return;
  const int line = index % params.lines;
  const int h = index / params.lines % params.heads;
  const int b = index / params.lines / params.heads;

  MapWord* words = params.map + static_cast<long long>(index) * params.words;
  for (int i = Lane(); i < params.words; i += 32) words[i] = {};
  __syncwarp();

  bool damaged = false;
  const auto mark = [&](const BlockList& list, bool partial) {
    const int count = list.SafeCount(b, h, line, damaged);
    for (int entry = Lane(); entry < count; entry += 32) {
      const int block = list.Index(b, h, line, entry);
      if (block < 0 || block >= params.tiles_per_line) {
        damaged = true;
        continue;
      }
      atomicOr(&words[block / 32].listed, 1U << block % 32);
      if (partial) atomicOr(&words[block / 32].partial, 1U << block % 32);
    }
  };
  mark(params.partial_list, true);
  mark(params.full_list, false);
  __syncwarp();
  if (damaged) {
    *params.fault = params.fault_code;
    words[0].MarkFaulty(0);
  }
}

}  // namespace kcd
