// The longer operations of scalar.cuh that activations and norms are made of.

#pragma once

#include "kernels/device/scalar_basic.cuh"

namespace kcd::op {

KCD_INLINE float Log2E() { return 1.44269504f; }
KCD_INLINE float Ln2() { return 0.693147181f; }

KCD_UNARY(Erf, erf)
KCD_WITH_FORMS(Sqrt, sqrt)
KCD_WITH_FORMS(Exp, exp)
KCD_WITH_FORMS(Exp2, exp2)
KCD_WITH_FORMS(Log, log)
KCD_WITH_FORMS(Log2, log2)
KCD_WITH_FORMS(Tanh, tanh)

#ifdef __CUDACC__
KCD_UNARY(Rsqrt, rsqrt)
#else
KCD_INLINE double Rsqrt(double x) { return 1 / ::sqrt(x); }
KCD_INLINE float Rsqrt(float x) { return Rsqrt(double{x}); }
#endif

// Division.

// A quotient of floats, however large or small, is an ordinary double.
KCD_INLINE float DivideAsDoubles(double a, double b) {
  double inverse = hardware::Rcp(b);
  double quotient = a * inverse;
  if (quotient == 0 || !(Abs(quotient) < Infinity<double>())) return quotient;
  inverse = fma(fma(-b, inverse, 1.0), inverse, inverse);
  inverse = fma(fma(-b, inverse, 1.0), inverse, inverse);
  quotient = a * inverse;
  return fma(fma(-b, quotient, a), inverse, quotient);
}

template <Form kForm = kPlain, Real T>
KCD_INLINE T Div(T a, T b) {
  if constexpr (kForm == kApproximate) {
    return a * hardware::Rcp(b);
  } else if constexpr (kForm == kNoCall) {
    if (!(Min(Abs(a), Abs(b)) > 0x1p-50f && Max(Abs(a), Abs(b)) < 0x1p50f)) [[unlikely]] {
      return DivideAsDoubles(a, b);
    }
    float inverse = hardware::Rcp(b);
    inverse = fmaf(fmaf(-b, inverse, 1.0f), inverse, inverse);
    const float quotient = a * inverse;
    return fmaf(fmaf(-b, quotient, a), inverse, quotient);
  } else {
    return a / b;
  }
}

// Roots.

template <>
KCD_INLINE float Sqrt<kNoCall>(float x) {
  const bool tiny = x < 0x1p-64f;
  const float scaled = tiny ? x * 0x1p64f : x;
  const float inverse = hardware::Rsqrt(scaled);
  const float estimate = scaled * inverse;
  const float root = fmaf(fmaf(-estimate, estimate, scaled), 0.5f * inverse, estimate);
  if (x == 0 || x == Infinity<float>()) return x;
  return tiny ? root * 0x1p-32f : root;
}

template <>
KCD_INLINE float Sqrt<kApproximate>(float x) {
  return hardware::Sqrt(x);
}

// Exponentials.

#ifndef __CUDACC__
// With no branch and no call, so that a softmax or an activation stays one vectorised loop.
template <>
KCD_INLINE float Exp<kPlain>(float x) {
  const auto multiply_add = [](float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
  };
  // Some CPUs take a hundred cycles to underflow, so what would is left out.
  const bool vanishes = x < -104.0f;
  x = BitCast<float>(BitCast<uint32>(x > 89.0f ? 89.0f : x) & (vanishes ? 0 : ~0U));

  // The sum's last bits are the doublings, and the biases of two exponents.
  constexpr float kRounder = 0x1.8p23f + 2 * 127;
  const float rounded = multiply_add(x, Log2E(), kRounder);
  const float doublings = rounded - kRounder;
  const float rest =
      multiply_add(doublings, -0x1.7f7d1cp-20f, multiply_add(doublings, -0x1.62e4p-1f, x));
  float series = multiply_add(1.0f / 5040, rest, 1.0f / 720);
  series = multiply_add(multiply_add(series, rest, 1.0f / 120), rest, 1.0f / 24);
  series = multiply_add(multiply_add(series, rest, 1.0f / 6), rest, 0.5f);
  series = multiply_add(series, rest * rest, rest) + 1;

  // In two halves, since 2^doublings may not be a normal float.
  const uint32 half = BitCast<uint32>(rounded) << 22 & 0x7f800000;
  const uint32 other = (BitCast<uint32>(rounded) << 23) - half;
  return vanishes ? 0 : series * BitCast<float>(half) * BitCast<float>(other);
}
#endif

template <>
KCD_INLINE float Exp<kApproximate>(float x) {
  return hardware::Exp2(x * Log2E());
}

template <>
KCD_INLINE float Exp2<kApproximate>(float x) {
  return hardware::Exp2(x);
}

template <>
KCD_INLINE float Log<kApproximate>(float x) {
  return hardware::Log2(x) * Ln2();
}

template <>
KCD_INLINE float Log2<kApproximate>(float x) {
  return hardware::Log2(x);
}

template <>
KCD_INLINE float Tanh<kApproximate>(float x) {
  return hardware::Tanh(x);
}

template <Form kForm = kPlain, Real T>
KCD_INLINE T Sigmoid(T x) {
  if constexpr (kForm == kApproximate) {
    // The divisor is quartered so that no reciprocal is subnormal, and so flushed.
    return 0.25f * hardware::Rcp(0.25f + hardware::Exp2(fmaf(x, -Log2E(), -2.0f)));
  } else {
    return Div<kForm>(T{1}, 1 + Exp(-x));
  }
}

}  // namespace kcd::op
