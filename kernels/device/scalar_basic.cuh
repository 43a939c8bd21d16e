// The operations of scalar.cuh that take a few instructions. Those on integers wrap.

#pragma once

#include "kernels/device/scalar_hardware.cuh"

// These define an operation as the math library's function.
#define KCD_UNARY(Name, name)                             \
  KCD_INLINE float Name(float x) { return ::name##f(x); } \
  KCD_INLINE double Name(double x) { return ::name(x); }
#define KCD_BINARY(Name, name)                                        \
  KCD_INLINE float Name(float x, float y) { return ::name##f(x, y); } \
  KCD_INLINE double Name(double x, double y) { return ::name(x, y); }
// For a function with other forms, which are specialisations.
#define KCD_WITH_FORMS(Name, name) \
  template <Form kForm = kPlain>   \
  KCD_INLINE float Name(float x) { \
    return ::name##f(x);           \
  }                                \
  KCD_INLINE double Name(double x) { return ::name(x); }

namespace kcd::op {

template <class T>
concept Integer = !Real<T>;

// Wide enough that C++ does not promote it to a signed type.
template <class T>
using Wrapping = typename UnsignedOf<sizeof(T) == 8 ? 8 : 4>::Type;

// NVRTC would warn of `a < 0` for a uint8.
KCD_INLINE bool IsNegative(int64 a) { return a < 0; }

template <Integer T>
KCD_INLINE T Add(T a, T b) {
  return Wrapping<T>(a) + Wrapping<T>(b);
}

template <Integer T>
KCD_INLINE T Sub(T a, T b) {
  return Wrapping<T>(a) - Wrapping<T>(b);
}

template <Integer T>
KCD_INLINE T Mul(T a, T b) {
  return Wrapping<T>(a) * Wrapping<T>(b);
}

template <Integer T>
KCD_INLINE T Neg(T a) {
  return 0 - Wrapping<T>(a);
}

template <Integer T>
KCD_INLINE T Abs(T a) {
  return IsNegative(a) ? Neg(a) : a;
}

template <Integer T>
KCD_INLINE T ShiftLeft(T a, T count) {
  return Wrapping<T>(count) < 8 * sizeof(T) ? Wrapping<T>(a) << count : 0;
}

template <Integer T>
KCD_INLINE T ShiftRight(T a, T count) {
  if (Wrapping<T>(count) < 8 * sizeof(T)) return a >> count;
  return IsNegative(a) ? -1 : 0;
}

KCD_UNARY(Abs, fabs)

// One copy of an operation, for all of its uses in a long expression.
template <class T, T (*kOperation)(T)>
KCD_NOINLINE T Outlined(T x) {
  return kOperation(x);
}
template <class T, T (*kOperation)(T, T)>
KCD_NOINLINE T Outlined(T x, T y) {
  return kOperation(x, y);
}

template <Real T>
KCD_INLINE bool Signbit(T x) {
  return BitCast<Bits<T>>(x) >> (8 * sizeof(T) - 1);
}

}  // namespace kcd::op
