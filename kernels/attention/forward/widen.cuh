// The kernel that makes a 16-bit copy of float8 keys or values, for TMA to load. A block takes
// kRows rows of one head.
//
// Needs the generated Params and constants (hopper.cc).

#pragma once

namespace kcd {

extern "C" __global__ void __launch_bounds__(kThreads)
    widen_float8(const __grid_constant__ Params params) {
  constexpr int kChunks = kColumns / 8;
  constexpr int kPerThread = (kRows * kChunks + kThreads - 1) / kThreads;
  const int first = blockIdx.x % params.tiles * kRows;
  const int h = blockIdx.x / params.tiles % params.heads;
  const int b = blockIdx.x / params.tiles / params.heads;
  const int count = min(params.rows - first, kRows) * kChunks;
  uint4 chunks[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const unsigned index = min(i * kThreads + threadIdx.x, count - 1);
    chunks[i] =
        params.from.LoadChunk(params.from.Row(b, h, first + index / kChunks), index % kChunks * 8);
  }
  // The copy is contiguous.
  auto* to = reinterpret_cast<uint4*>(params.to.Row(b, h, first));
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (i * kThreads + threadIdx.x < count) to[i * kThreads + threadIdx.x] = chunks[i];
  }
}

}  // namespace kcd
