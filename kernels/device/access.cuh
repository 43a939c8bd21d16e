// How a fused kernel finds and moves a run of neighbouring elements, in one aligned access. The
// forms for the host let tests run a GPU's kernels there.

#pragma once

#include "kernels/device/scalar_types.cuh"

namespace kcd {

// n / d for n < 2^31, by the multiplier and shift that ir::Builder::Divide finds for d.
KCD_INLINE int32 Quotient(uint32 n, uint32 multiplier, uint32 shift) {
  return (static_cast<uint32>(uint64{n} * multiplier >> 32) + n) >> shift;
}

template <int kWords>
struct alignas(4 * kWords) Words {
  uint32 words[kWords];
};

template <int kWords>
KCD_INLINE void LoadWords(uint32* to, const void* from) {
  const Words<kWords> run = *static_cast<const Words<kWords>*>(from);
#pragma unroll
  for (int i = 0; i < kWords; ++i) to[i] = run.words[i];
}

// The caches are told to evict the words before anything else.
template <int kWords>
KCD_INLINE void LoadWordsForLastUse(uint32* to, const void* from) {
#ifdef __CUDACC__
  if constexpr (kWords == 4) {
    asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from));
    return;
  }
#endif
  LoadWords<kWords>(to, from);
}

template <int kWords>
KCD_INLINE void StoreWords(void* to, const uint32* from) {
  Words<kWords> run;
#pragma unroll
  for (int i = 0; i < kWords; ++i) run.words[i] = from[i];
  *static_cast<Words<kWords>*>(to) = run;
}

// Element number `i` of those that `words` hold.
template <class T>
KCD_INLINE T Unpacked(const uint32* words, int i) {
  if constexpr (sizeof(T) == 8) {
    return op::BitCast<T>(uint64{words[2 * i + 1]} << 32 | words[2 * i]);
  } else {
    return op::FromBits<T>(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
  }
}

// `Value` is T, or float for a narrow float, which is rounded here.
template <int kCount, class T, class Value>
KCD_INLINE void StoreRun(T* to, const Value* values) {
  constexpr int kBytes = sizeof(T);
  Words<kCount * kBytes / 4> run = {};
#pragma unroll
  for (int i = 0; i < kCount; i += op::NarrowFloat<T> ? 2 : 1) {
    if constexpr (op::NarrowFloat<T>) {
      run.words[i * kBytes / 4] |= op::NarrowPair<T>(values[i], values[i + 1])
                                   << (i * kBytes % 4 * 8);
    } else {
      const uint64 bits = op::BitCast<op::Bits<T>>(values[i]);
      run.words[i * kBytes / 4] |= bits << (i * kBytes % 4 * 8);
      if constexpr (kBytes == 8) run.words[2 * i + 1] = bits >> 32;
    }
  }
  *reinterpret_cast<decltype(run)*>(to) = run;
}

template <class T>
KCD_INLINE void Conceal([[maybe_unused]] T* element) {
#ifdef __CUDACC__
  asm volatile("" : "+h"(*reinterpret_cast<uint16*>(element)));
#endif
}

}  // namespace kcd
