// Counters in global memory, by which the blocks of one launch wait for each other. A block may
// wait only for work that a running block has taken.

#pragma once

#include "kernels/device/warp.cuh"

namespace kcd {

// For a whole warp. Whoever then sees the count also sees what the warp has written, or has waited
// for.
inline void CountUp(unsigned* counter) {
  __syncwarp();
  if (Lane() == 0)
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// These two order nothing else. They suit a count of TMA's stores that have finished.
inline void CountUpUnordered(unsigned* counter) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
inline unsigned PeekCount(const unsigned* counter) {
  unsigned count;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

inline void AwaitCount(const unsigned* counter, unsigned count) {
  asm volatile(
      "{ .reg .pred early; .reg .b32 seen;\n"
      "again: ld.acquire.gpu.global.b32 seen, [%0];\n"
      "setp.ne.b32 early, seen, %1;\n"
      "@early bra again; }" ::"l"(counter),
      "r"(count)
      : "memory");
}

}  // namespace kcd
