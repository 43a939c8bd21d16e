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
T __shfl_xor_sync(unsigned, T value, int mask) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = machine->shuffle(bits, mask);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ULL * a * b >> 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// Only attention calls these, but the headers that it shares name them.
int __shfl_sync(unsigned, int, int);
unsigned long long __cvta_generic_to_shared(const void*);
float __uint_as_float(unsigned);
extern "C" float fmaxf(float, float) noexcept;
// NOLINTEND(bugprone-reserved-identifier)

namespace kcd::reduction {
inline thread_local __align__(16) unsigned char stash[test::kDynamicSharedBytes];
}

template <class Params>
void Enter(void (*kernel)(Params), kcd::test::Machine* given, const void* bytes) {
  machine = given;
  Params params;
  __builtin_memcpy(&params, bytes, sizeof params);
  kernel(params);
}
