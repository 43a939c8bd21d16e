// Sine and cosine. Those of a float, unlike the toolkit's, need no stack, and the two of one angle
// share nearly all their work.

#pragma once

#include "kernels/device/scalar_hardware.cuh"

namespace kcd::op {
namespace trig {

// sin(angle + quadrant pi/2), for an angle of at most about pi/4.
KCD_INLINE float SinOfReduced(float angle, uint32 quadrant) {
  const float s = angle * angle;
  // Adding +0 keeps the sign of sin(-0).
  const float sine = fmaf(fmaf(fmaf(-1.9577722e-4f, s, 8.3327005e-3f), s, -0.16666664f),
                          fmaf(s, angle, 0.0f), angle);
  const float cosine =
      fmaf(fmaf(fmaf(fmaf(2.453775e-5f, s, -1.3888255e-3f), s, 0.041666664f), s, -0.5f), s, 1.0f);
  return BitCast<float>(BitCast<uint32>(quadrant & 1 ? cosine : sine) ^ (quadrant >> 1 << 31));
}

// Payne and Hanek's reduction: x 2/pi modulo 4, from the 96 bits of 2/pi that matter for x's
// exponent. The table is chosen from with selects, since an array would live on the stack.
KCD_INLINE float SinOfLarge(float x, uint32 quarter_turns) {
  constexpr uint64 kTwoOverPi0 = 0xa2f9836e, kTwoOverPi1 = 0x4e441529fc2757d1,
                   kTwoOverPi2 = 0xf534ddc0db629599, kTwoOverPi3 = 0x3c439041fe5163ab;
  const uint32 bits = BitCast<uint32>(x);
  const uint64 significand = (bits & 0x7fffff) | 0x800000;
  const uint32 first_bit = (bits >> 23 & 0xff) - 120;
  const uint32 word = first_bit / 64, shift = first_bit % 64;
  const uint64 a = word == 0 ? kTwoOverPi0 : word == 1 ? kTwoOverPi1 : kTwoOverPi2;
  const uint64 b = word == 0 ? kTwoOverPi1 : word == 1 ? kTwoOverPi2 : kTwoOverPi3;
  const uint64 c = word == 0 ? kTwoOverPi2 : kTwoOverPi3;
  const uint64 high = a << shift | b >> 1 >> (63 - shift);
  const uint64 low = (b << shift | c >> 1 >> (63 - shift)) >> 32;

  // Quarter turns, with 62 bits of fraction.
  uint64 turns = significand * high + (significand * low >> 32);
  if (x < 0) turns = 0 - turns;
  const float angle = static_cast<double>(static_cast<int64>(turns << 2)) * 0x1.921fb54442d18p-64;
  // x * 0 makes an infinity NaN.
  return SinOfReduced(fmaf(x, 0.0f, angle), ((turns + (uint64{1} << 61)) >> 62) + quarter_turns);
}

KCD_NOINLINE float CallSinOfLarge(float x, uint32 quarter_turns) {
  return SinOfLarge(x, quarter_turns);
}

KCD_INLINE bool IsLarge(float x) { return fabsf(x) >= 0x1p16f; }

KCD_INLINE float SinOfSmall(float x, uint32 quarter_turns) {
  // Adding this rounds to an integer, and leaves that in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const float rounded = fmaf(x, 0.63661977f, kRounder);
  const float turns = rounded - kRounder;
  float angle = fmaf(turns, -0x1.921fb4p0f, x);
  angle = fmaf(turns, -0x1.4442d0p-24f, angle);
  angle = fmaf(turns, -0x1.846988p-48f, angle);
  return SinOfReduced(angle, BitCast<uint32>(rounded) + quarter_turns);
}

// sin(x + quarter_turns pi/2).
template <Form kForm>
KCD_INLINE float Sin(float x, uint32 quarter_turns) {
  const float result = SinOfSmall(x, quarter_turns);
  if (IsLarge(x)) [[unlikely]] {
    return kForm == kPlain ? CallSinOfLarge(x, quarter_turns) : SinOfLarge(x, quarter_turns);
  }
  return result;
}

}  // namespace trig

template <Form kForm = kPlain>
KCD_INLINE float Sin(float x) {
  return trig::Sin<kForm>(x, 0);
}
KCD_INLINE double Sin(double x) { return ::sin(x); }

template <Form kForm = kPlain>
KCD_INLINE float Cos(float x) {
  return trig::Sin<kForm>(x, 1);
}
KCD_INLINE double Cos(double x) { return ::cos(x); }

}  // namespace kcd::op
