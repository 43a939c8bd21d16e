// The operands of a routine (kernels/plan/assembly.h), which are registers or constants of its
// user's PTX, numbered from 0. A bool is a predicate. A smaller integer is extended to 32 bits,
// and a narrow float is the low bits of a word whose others mean nothing.

#pragma once

#include "kernels/device/scalar_types.cuh"

namespace kcd::routine {

template <class T, int kNumber>
KCD_INLINE T In() {
  if constexpr (op::Same<T, bool>) {
    uint32 word;
    asm("selp.b32 %0, 1, 0, kcd_operand_%1;" : "=r"(word) : "n"(kNumber));
    return word != 0;
  } else if constexpr (sizeof(T) == 8) {
    uint64 bits;
    asm("mov.b64 %0, kcd_operand_%1;" : "=l"(bits) : "n"(kNumber));
    return op::BitCast<T>(bits);
  } else {
    uint32 word;
    asm("mov.b32 %0, kcd_operand_%1;" : "=r"(word) : "n"(kNumber));
    return op::FromBits<T>(word);
  }
}

// An address of 32 bits in the block's shared memory.
template <class T, int kNumber>
KCD_INLINE T* InShared() {
  return static_cast<T*>(__cvta_shared_to_generic(In<uint32, kNumber>()));
}

// An operand that is written is none of those that are read.
template <class T, int kNumber>
KCD_INLINE void Out(T value) {
  if constexpr (op::Same<T, bool>) {
    asm volatile("setp.ne.b32 kcd_operand_%1, %0, 0;" ::"r"(uint32{value}), "n"(kNumber));
  } else if constexpr (op::NarrowFloat<T>) {
    Out<uint32, kNumber>(value.bits);
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("mov.b64 kcd_operand_%1, %0;" ::"l"(op::BitCast<uint64>(value)), "n"(kNumber));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("mov.b32 kcd_operand_%1, %0;" ::"r"(op::BitCast<uint32>(value)), "n"(kNumber));
  } else {
    Out<int32, kNumber>(value);
  }
}

}  // namespace kcd::routine
