// Enough of CUDA for the host's compiler to build a pointwise kernel or a reduction.

#pragma once

#include "tests/kernels/machine.h"

inline kcd::test::Machine* machine;

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define threadIdx (machine->thread)
#define blockIdx (machine->block)
#define gridDim (machine->grid)
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// All the threads of a block take turns on one of the CPU's.
#define __shared__ thread_local

inline void __syncthreads() { machine->synchronise(); }
template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = machine->shuffle(bits, lane);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  return __shfl_sync(lanes, value, static_cast<int>(threadIdx.x % 32) ^ mask);
}
// NOLINTEND(bugprone-reserved-identifier)

inline thread_local __align__(16) unsigned char kcd_shared[kcd::test::kDynamicSharedBytes];

template <class Params>
void Enter(void (*kernel)(Params), kcd::test::Machine* given, const void* bytes) {
  machine = given;
  Params params;
  __builtin_memcpy(&params, bytes, sizeof params);
  kernel(params);
}
