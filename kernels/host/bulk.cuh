// The float operations that a compiler cannot vectorise, each over a whole buffer and in place.
//
// They use glibc's vector math library where it has them. Its results differ a little from the
// scalar ones, so every element goes through it, and equal arguments give equal results wherever
// they lie. A buffer has room for whole vectors.

#pragma once

#include "kernels/device/scalar.cuh"

namespace kcd::host::bulk {

// A function's name in libmvec has its instruction set, its lanes and a `v` for each argument.
#if defined(__AVX512F__)
#define KCD_FLOATS(name) _ZGVeN16##name##f
#define KCD_DOUBLES(name) _ZGVeN8##name
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
#define KCD_FLOATS(name) _ZGVdN8##name##f
#define KCD_DOUBLES(name) _ZGVdN4##name
constexpr int kVectorBytes = 32;
#else
#define KCD_FLOATS(name) _ZGVbN4##name##f
#define KCD_DOUBLES(name) _ZGVbN2##name
constexpr int kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));

template <class T>
KCD_INLINE void Pad(T* x, int length) {
  for (int i = length; i % (kVectorBytes / sizeof(T)) != 0; ++i) x[i] = x[0];
}

// False if the library lacks `function`.
template <class Vector, class... Vectors, class T, class... Ts>
KCD_NOINLINE bool Apply(Vector (*function)(Vector, Vectors...), int length, T* x, Ts*... more) {
  if (function == nullptr) return false;
  (Pad(x, length), ..., Pad(more, length));
  for (int i = 0; i < length; i += kVectorBytes / sizeof(T)) {
    Vector& vector = *reinterpret_cast<Vector*>(x + i);
    vector = function(vector, *reinterpret_cast<Vector*>(more + i)...);
  }
  return true;
}

// Each is a template only so that those which a kernel does not use cost it no compile time.
#define KCD_UNARY(Name, name)                                                             \
  extern "C" [[gnu::weak]] Floats KCD_FLOATS(v_##name)(Floats);                           \
  extern "C" [[gnu::weak]] Doubles KCD_DOUBLES(v_##name)(Doubles);                        \
  template <class T>                                                                      \
  KCD_NOINLINE void Name(T* x, int length) {                                              \
    if (Apply(Choose<T>(KCD_FLOATS(v_##name), KCD_DOUBLES(v_##name)), length, x)) return; \
    for (int i = 0; i < length; ++i) x[i] = op::Name(x[i]);                               \
  }
#define KCD_SCALAR_BINARY(Name)                                   \
  template <class T>                                              \
  KCD_NOINLINE void Name(T* x, T* y, int length) {                \
    for (int i = 0; i < length; ++i) x[i] = op::Name(x[i], y[i]); \
  }
#define KCD_BINARY(Name, name)                                                                 \
  extern "C" [[gnu::weak]] Floats KCD_FLOATS(vv_##name)(Floats, Floats);                       \
  extern "C" [[gnu::weak]] Doubles KCD_DOUBLES(vv_##name)(Doubles, Doubles);                   \
  template <class T>                                                                           \
  KCD_NOINLINE void Name(T* x, T* y, int length) {                                             \
    if (Apply(Choose<T>(KCD_FLOATS(vv_##name), KCD_DOUBLES(vv_##name)), length, x, y)) return; \
    for (int i = 0; i < length; ++i) x[i] = op::Name(x[i], y[i]);                              \
  }

template <class T>
KCD_INLINE auto Choose(auto for_floats, auto for_doubles) {
  if constexpr (op::Same<T, float>) {
    return for_floats;
  } else {
    return for_doubles;
  }
}

KCD_UNARY(Exp, exp)
KCD_UNARY(Exp2, exp2)
KCD_UNARY(Expm1, expm1)
KCD_UNARY(Log, log)
KCD_UNARY(Log2, log2)
KCD_UNARY(Log10, log10)
KCD_UNARY(Log1p, log1p)
KCD_UNARY(Sin, sin)
KCD_UNARY(Cos, cos)
KCD_UNARY(Tan, tan)
KCD_UNARY(Asin, asin)
KCD_UNARY(Acos, acos)
KCD_UNARY(Atan, atan)
KCD_UNARY(Sinh, sinh)
KCD_UNARY(Cosh, cosh)
KCD_UNARY(Tanh, tanh)
KCD_UNARY(Asinh, asinh)
KCD_UNARY(Acosh, acosh)
KCD_UNARY(Atanh, atanh)
KCD_UNARY(Erf, erf)
KCD_UNARY(Erfc, erfc)
KCD_BINARY(Pow, pow)
KCD_BINARY(Atan2, atan2)
KCD_BINARY(Hypot, hypot)
KCD_SCALAR_BINARY(Fmod)
KCD_SCALAR_BINARY(Mod)
KCD_SCALAR_BINARY(FloorDiv)

#undef KCD_UNARY
#undef KCD_BINARY
#undef KCD_SCALAR_BINARY
#undef KCD_FLOATS
#undef KCD_DOUBLES

template <class T>
KCD_NOINLINE void Sigmoid(T* x, int length) {
  for (int i = 0; i < length; ++i) x[i] = -x[i];
  Exp(x, length);
  for (int i = 0; i < length; ++i) x[i] = 1 / (1 + x[i]);
}

// The same code as on a GPU.
template <uint32 kQuarterTurns>
KCD_NOINLINE void TurnedSin(float* x, int length) {
  int large = 0;
  for (int i = 0; i < length; ++i) large |= op::trig::IsLarge(x[i]);
  if (large) {
    for (int i = 0; i < length; ++i) x[i] = op::trig::Sin<op::kPlain>(x[i], kQuarterTurns);
  } else {
    for (int i = 0; i < length; ++i) x[i] = op::trig::SinOfSmall(x[i], kQuarterTurns);
  }
}
KCD_INLINE void Sin(float* x, int length) { TurnedSin<0>(x, length); }
KCD_INLINE void Cos(float* x, int length) { TurnedSin<1>(x, length); }

}  // namespace kcd::host::bulk
