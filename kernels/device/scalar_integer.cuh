// Powers and division of integers. They wrap, and have a result for any arguments.

#pragma once

#include "kernels/device/scalar_basic.cuh"

namespace kcd::op {

template <Integer T>
KCD_INLINE T Pow(T base, T exponent) {
  if (IsNegative(exponent)) return Abs(base) == 1 ? (exponent & 1 ? base : 1) : 0;
  T result = 1;
  for (; exponent != 0; exponent >>= 1, base = Mul(base, base)) {
    if (exponent & 1) result = Mul(result, base);
  }
  return result;
}

// Takes both as unsigned. `b` is not 0.
template <Form kForm = kPlain, Integer T>
KCD_INLINE T UnsignedDiv(T a, T b) {
  if constexpr (kForm == kPlain || sizeof(T) < 8) {
    return Wrapping<T>(a) / Wrapping<T>(b);
  } else {
    // Each round takes off about 20 bits. The margin outweighs every rounding error, so that no
    // round takes too much.
    const uint64 divisor = b;
    const float inverse = hardware::Rcp(static_cast<float>(divisor)) * (1 - 0x1p-20f);
    uint64 quotient = 0;
    for (uint64 rest = a; rest >= divisor;) {
      const uint64 step = Max<uint64>(static_cast<float>(rest) * inverse, 1);
      quotient += step;
      rest -= step * divisor;
    }
    return quotient;
  }
}

template <Form kForm = kPlain, Integer T>
KCD_INLINE T UnsignedMod(T a, T b) {
  return Sub(a, Mul(UnsignedDiv<kForm>(a, b), b));
}

template <Form kForm = kPlain, Integer T>
KCD_INLINE T TruncDiv(T a, T b) {
  using Unsigned = Wrapping<T>;
  if (b == 0) return 0;
  const T quotient = UnsignedDiv<kForm, Unsigned>(IsNegative(a) ? 0 - Unsigned(a) : Unsigned(a),
                                                  IsNegative(b) ? 0 - Unsigned(b) : Unsigned(b));
  return IsNegative(a) != IsNegative(b) ? Neg(quotient) : quotient;
}

template <Form kForm = kPlain, Integer T>
KCD_INLINE T FloorDiv(T a, T b) {
  if (b > 0) {
    // For a negative a, floor(a / b) is ~(~a / b).
    const T flip = IsNegative(a) ? -1 : 0;
    return UnsignedDiv<kForm, T>(a ^ flip, b) ^ flip;
  }
  const T quotient = TruncDiv<kForm>(a, b);
  return IsNegative(b) && a > 0 && Mul(quotient, b) != a ? quotient - 1 : quotient;
}

template <Form kForm = kPlain, Integer T>
KCD_INLINE T Fmod(T a, T b) {
  return b == 0 ? 0 : Sub(a, Mul(TruncDiv<kForm>(a, b), b));
}

template <Form kForm = kPlain, Integer T>
KCD_INLINE T Mod(T a, T b) {
  return b == 0 ? 0 : Sub(a, Mul(FloorDiv<kForm>(a, b), b));
}

}  // namespace kcd::op
