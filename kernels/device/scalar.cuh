// The operations that generated code calls: one function for each row of kernels/expr/ops.cc that
// C++ has no operator for. Only a float has forms other than kPlain.
//
// This file has the rarer ones, and includes the rest. Reading them all takes NVRTC a twentieth of
// a small kernel's compile, so expr::Includes names only the parts that a kernel needs.

#pragma once

#include "kernels/device/scalar_common.cuh"
#include "kernels/device/scalar_integer.cuh"
#include "kernels/device/scalar_trig.cuh"

namespace kcd::op {

KCD_UNARY(Floor, floor)
KCD_UNARY(Ceil, ceil)
KCD_UNARY(Trunc, trunc)
KCD_UNARY(Round, rint)
KCD_UNARY(Expm1, expm1)
KCD_UNARY(Log10, log10)
KCD_UNARY(Log1p, log1p)
KCD_UNARY(Asin, asin)
KCD_UNARY(Acos, acos)
KCD_UNARY(Atan, atan)
KCD_UNARY(Sinh, sinh)
KCD_UNARY(Cosh, cosh)
KCD_UNARY(Atanh, atanh)
KCD_UNARY(Erfc, erfc)
KCD_BINARY(Copysign, copysign)
KCD_BINARY(Pow, pow)
KCD_WITH_FORMS(Asinh, asinh)
KCD_WITH_FORMS(Acosh, acosh)

// Division.

template <Form kForm = kPlain, Real T>
KCD_INLINE T TruncDiv(T a, T b) {
  return Trunc(Div<kForm>(a, b));
}

template <Form kForm = kPlain, Real T>
KCD_INLINE T Fmod(T a, T b) {
  if constexpr (Same<T, double>) {
    return ::fmod(a, b);
  } else {
    return ::fmodf(a, b);
  }
}

template <Form kForm = kPlain, Real T>
KCD_INLINE T Mod(T a, T b) {
  const T rest = Fmod<kForm>(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// Not floor(a / b), which is one too large where the quotient rounds up to an integer.
template <Form kForm = kPlain, Real T>
KCD_INLINE T FloorDiv(T a, T b) {
  const T rest = b == 0 ? 0 : Fmod<kForm>(a, b);
  T quotient = Div<kForm>(a - rest, b);
  if (rest != 0 && (rest < 0) != (b < 0)) quotient -= 1;
  if (quotient == 0) return Signbit(a) != Signbit(b) ? -T{0} : T{0};
  const T whole = Floor(quotient);
  return quotient - whole > T{0.5} ? whole + 1 : whole;
}

// Roots and logarithms.

template <Form kForm = kPlain, Real T>
KCD_INLINE T Hypot(T a, T b) {
  if constexpr (Same<T, double>) {
    return ::hypot(a, b);
  } else if constexpr (kForm == kPlain) {
    return ::hypotf(a, b);
  } else {
    if (Abs(a) == Infinity<T>() || Abs(b) == Infinity<T>()) return Infinity<T>();
    const float larger = Max(Abs(a), Abs(b));
    const float scale = larger > 0x1p50f ? 0x1p-90f : larger < 0x1p-50f ? 0x1p90f : 1.0f;
    const float unscale = larger > 0x1p50f ? 0x1p90f : larger < 0x1p-50f ? 0x1p-90f : 1.0f;
    a *= scale;
    b *= scale;
    return Mul(Sqrt<kForm>(fmaf(a, a, b * b)), unscale);
  }
}

// NVRTC 12's own make calls. Past 2^12, both are log(2x) to a float's precision.
template <>
KCD_INLINE float Asinh<kNoCall>(float x) {
  const float a = Abs(x);
  if (a > 0x1p12f) return Copysign(Log(a) + Ln2(), x);
  return Copysign(Log1p(a + Div<kNoCall>(a * a, 1 + Sqrt<kNoCall>(fmaf(a, a, 1.0f)))), x);
}

template <>
KCD_INLINE float Acosh<kNoCall>(float x) {
  if (x > 0x1p12f) return Log(x) + Ln2();
  const float excess = x < 1 ? Nan<float>() : x - 1;
  return Log1p(excess + Sqrt<kNoCall>(excess * (excess + 2)));
}

// Angles.

template <Form kForm = kPlain>
KCD_INLINE float Tan(float x) {
  return Div<kForm>(Sin<kForm>(x), Cos<kForm>(x));
}
KCD_INLINE double Tan(double x) { return ::tan(x); }

template <Form kForm = kPlain, Real T>
KCD_INLINE T Atan2(T y, T x) {
  if constexpr (Same<T, double>) {
    return ::atan2(y, x);
  } else if constexpr (kForm == kPlain) {
    return ::atan2f(y, x);
  } else {
    // Two zeros, or two infinities, have a direction but no quotient.
    const float slope = Abs(y) != Abs(x) ? Div<kForm>(Abs(y), Abs(x)) : y != 0;
    const float angle = Atan(slope);
    return Copysign(Signbit(x) ? 3.14159265f - angle : angle, y);
  }
}

}  // namespace kcd::op
