// What the lanes of a warp do together, and a few single instructions.

#pragma once

#include "kernels/device/launch.cuh"

namespace kcd {

constexpr unsigned kAllLanes = 0xffffffff;

constexpr float kLog2E = 1.4426950408889634F;

inline int Lane() { return threadIdx.x % 32; }

// The same value, in a form that the compiler knows to be equal in all lanes.
inline int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

inline int WarpIndex() { return Uniform(threadIdx.x / 32); }

// Over the four lanes that hold one row of a matrix fragment.
inline float QuadMax(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}
inline float QuadSum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

inline unsigned SharedAddress(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Within 2 units in the last place. Results below 2^-126 become 0.
inline float FastExp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within 1 unit in the last place. `/` would compile to a call, which serialises wgmma.
inline float FastReciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

inline float Infinity() { return __uint_as_float(0x7f800000); }
inline float NotANumber() { return __uint_as_float(0x7fffffff); }

}  // namespace kcd
