// Changes to global memory that many threads of a GPU may make at once. On the host, only one
// thread may change a tensor in these ways, though any may report faults.

#pragma once

#include "kernels/device/scalar_basic.cuh"

namespace kcd {

#ifdef __CUDACC__
#define KCD_ATOMIC(Name, Type, constraint, instruction, on_host)                                  \
  KCD_INLINE void Name(Type* to, Type value) {                                                    \
    asm volatile("red.global." instruction " [%0], %1;" ::"l"(to), constraint(value) : "memory"); \
  }
#else
#define KCD_ATOMIC(Name, Type, constraint, instruction, on_host) \
  KCD_INLINE void Name(Type* to, Type value) { *to = on_host; }
#endif

// As in eager PyTorch, a GPU takes subnormal float32 terms for 0.
KCD_ATOMIC(AtomicAdd, float, "f", "add.f32", *to + value)
KCD_ATOMIC(AtomicAdd, double, "d", "add.f64", *to + value)
KCD_ATOMIC(AtomicAdd, int32, "r", "add.s32", op::Add(*to, value))
KCD_ATOMIC(AtomicAdd, int64, "l", "add.u64", op::Add(*to, value))
KCD_ATOMIC(AtomicMax, int32, "r", "max.s32", op::Max(*to, value))

#undef KCD_ATOMIC

// `to` is aligned to the run's size.
template <int kCount, class T>
KCD_INLINE void AddRun(T* to, const T* values) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if constexpr (kCount == 4 && op::Same<T, float>) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
    return;
  }
#endif
#pragma unroll
  for (int i = 0; i < kCount; ++i) AtomicAdd(to + i, values[i]);
}

KCD_INLINE void ReportFaults(int32* word, int32 faults) {
#ifdef __CUDACC__
  if (faults != 0) *word = __ffs(faults);
#else
  if (faults != 0) __atomic_store_n(word, __builtin_ffs(faults), __ATOMIC_RELAXED);
#endif
}

}  // namespace kcd
