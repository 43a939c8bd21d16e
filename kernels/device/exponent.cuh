// Takes a float's exponent off, and puts one on (ir::Intrinsic has the contracts).

#pragma once

#include "kernels/device/scalar_basic.cuh"

namespace kcd::op {

template <Real T>
struct Fields {
  enum : int32 { kFractionBits = sizeof(T) == 4 ? 23 : 52, kBias = sizeof(T) == 4 ? 127 : 1023 };
};

template <Real T>
KCD_INLINE int32 Exponent(T x) {
  constexpr int32 kOnes = 2 * Fields<T>::kBias + 1;
  const auto field = static_cast<int32>(BitCast<Bits<T>>(x) >> Fields<T>::kFractionBits & kOnes);
  return field == 0 || field == kOnes ? 0 : field - Fields<T>::kBias;
}

template <Real T>
KCD_INLINE T Fraction(T x) {
  const auto exponent = static_cast<Bits<T>>(Exponent(x));
  return BitCast<T>(BitCast<Bits<T>>(x) - (exponent << Fields<T>::kFractionBits));
}

template <Real T>
KCD_INLINE T Scale(T x, int32 exponent) {
  const auto field = static_cast<Bits<T>>(exponent + Fields<T>::kBias);
  return Mul(x, BitCast<T>(field << Fields<T>::kFractionBits));
}

}  // namespace kcd::op
