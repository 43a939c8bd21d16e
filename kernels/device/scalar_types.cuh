// The element types, and the casts between them.
//
// The scalar*.cuh headers need no toolkit header, and also compile with the host's C++ compiler.

#pragma once

#ifdef __CUDACC__
#define KCD_INLINE __device__ __forceinline__
#define KCD_NOINLINE __device__ __noinline__ inline
#else
#include "kernels/device/scalar_libm.cuh"
#define KCD_INLINE __attribute__((always_inline)) inline
#define KCD_NOINLINE __attribute__((noinline)) inline
// Stands before a loop in which no trip reads what another writes.
#ifdef __clang__
#define KCD_VECTORISE _Pragma("clang loop vectorize(assume_safety)")
#else
#define KCD_VECTORISE _Pragma("GCC ivdep")
#endif
#endif

namespace kcd {

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

// These are only stored. Arithmetic on them is done in float.
struct Half {
  uint16 bits;
};
struct BFloat16 {
  uint16 bits;
};
struct Float8E4M3 {
  uint8 bits;
};
struct Float8E5M2 {
  uint8 bits;
};

namespace op {

// Constants in device headers are enums. NVRTC gives a constexpr variable outside a function a
// place in device memory, which every module would then carry and load.
template <class A, class B>
struct Comparison {
  enum { kEqual = false };
};
template <class A>
struct Comparison<A, A> {
  enum { kEqual = true };
};

template <class A, class B>
concept Same = (Comparison<A, B>::kEqual != 0);

template <class T>
concept Real = Same<T, float> || Same<T, double>;
template <class T>
concept NarrowFloat = requires(T x) { x.bits; };

template <class To, class From>
KCD_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

template <class T>
KCD_INLINE T Infinity() {
  return BitCast<float>(0x7f800000u);
}

template <class T>
KCD_INLINE T Nan() {
  return BitCast<float>(0x7fc00000u);
}

// A narrow float in software. kMax is the bits of its largest finite value. A larger value becomes
// infinite, or that largest one if the format has no infinity.
template <int kExponentBits, int kFractionBits, uint32 kMax>
struct Format {
  enum : uint32 {
    kDropped = 23 - kFractionBits,
    kSign = kExponentBits + kFractionBits,
    kRebias = (128 - (1 << (kExponentBits - 1))) << 23,
    kNan = (1 << kSign) - 1,
    kOverflow = kMax + 1 == kNan ? kMax : kMax + 1,
  };

  static KCD_INLINE float Widen(uint32 bits) {
    const uint32 magnitude = bits & kNan;
    float x = BitCast<float>(magnitude << kDropped) * BitCast<float>(0x3f800000u + kRebias);
    if (magnitude > kMax) {
      x = magnitude == kMax + 1 && magnitude != kNan ? Infinity<float>() : Nan<float>();
    }
    return BitCast<float>(BitCast<uint32>(x) | (bits >> kSign << 31));
  }

  static KCD_INLINE uint32 Narrow(float x) {
    const uint32 magnitude = BitCast<uint32>(x) & 0x7fffffff;
    const uint32 tie_to_even = (1 << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
    uint32 code = (magnitude - kRebias + tie_to_even) >> kDropped;
    if (magnitude < kRebias + (1 << 23)) {
      // The last place of this sum is the least subnormal, so the addition does the rounding.
      constexpr uint32 kAnchor = kRebias + ((kDropped + 1) << 23);
      code = BitCast<uint32>(BitCast<float>(magnitude) + BitCast<float>(kAnchor)) - kAnchor;
    }
    if (code > kMax) code = magnitude > 0x7f800000 ? kNan : kOverflow;
    return code | (BitCast<uint32>(x) >> 31 << kSign);
  }
};

using HalfFormat = Format<5, 10, 0x7bff>;
using E4M3Format = Format<4, 3, 0x7e>;
using E5M2Format = Format<5, 2, 0x7b>;

KCD_INLINE float Widen(Half x) {
#ifdef __CUDACC__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  return HalfFormat::Widen(x.bits);
#endif
}
KCD_INLINE float Widen(BFloat16 x) { return BitCast<float>(uint32{x.bits} << 16); }
KCD_INLINE float Widen(Float8E4M3 x) { return E4M3Format::Widen(x.bits); }
KCD_INLINE float Widen(Float8E5M2 x) { return E5M2Format::Widen(x.bits); }

// It has a float's exponents, so a carry is all that subnormal numbers and overflow need.
KCD_INLINE uint32 NarrowToBFloat16(float x) {
  const uint32 bits = BitCast<uint32>(x);
  return (x != x ? bits | 0x7fff0000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Two floats rounded to a narrow float, side by side in the low bits of a word. The GPU does this
// sooner than it rounds one.
template <class T>
KCD_INLINE uint32 NarrowPair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32 pair;
  if constexpr (Same<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  if constexpr (Same<T, Half>) return HalfFormat::Narrow(low) | HalfFormat::Narrow(high) << 16;
  return NarrowToBFloat16(low) | NarrowToBFloat16(high) << 16;
#endif
}

template <>
KCD_INLINE uint32 NarrowPair<Float8E4M3>(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return E4M3Format::Narrow(low) | E4M3Format::Narrow(high) << 8;
#endif
}

// The GPU's own conversion saturates, where this format has infinities.
template <>
KCD_INLINE uint32 NarrowPair<Float8E5M2>(float low, float high) {
  return E5M2Format::Narrow(low) | E5M2Format::Narrow(high) << 8;
}

// Rounds toward zero and saturates. NaN gives 0.
template <class To, class From>
KCD_INLINE To Saturate(From x) {
  if (x != x) return 0;
#ifndef __CUDACC__  // The GPU's conversion saturates by itself.
  constexpr To kMax = (uint64{1} << (8 * sizeof(To) - 1)) - 1;
  if (x >= static_cast<From>(kMax)) return kMax;
  if (x <= static_cast<From>(-kMax - 1)) return -kMax - 1;
  return static_cast<To>(x);
#else
  if constexpr (sizeof(From) == 4) return sizeof(To) == 4 ? __float2int_rz(x) : __float2ll_rz(x);
  return sizeof(To) == 4 ? __double2int_rz(x) : __double2ll_rz(x);
#endif
}

template <class To, class From>
KCD_INLINE To Cast(From x) {
  if constexpr (Same<To, From>) {
    return x;
  } else if constexpr (NarrowFloat<From>) {
    return Cast<To>(Widen(x));
  } else if constexpr (NarrowFloat<To>) {
    return {static_cast<decltype(To::bits)>(NarrowPair<To>(x, 0))};
  } else if constexpr (!Real<From> || Real<To> || Same<To, bool>) {
    return static_cast<To>(x);
  } else if constexpr (Same<To, int32>) {
    return Saturate<int32>(x);
  } else {
    return static_cast<To>(Saturate<int64>(x));
  }
}

template <int kBytes>
struct UnsignedOf;
template <>
struct UnsignedOf<1> {
  using Type = uint8;
};
template <>
struct UnsignedOf<2> {
  using Type = uint16;
};
template <>
struct UnsignedOf<4> {
  using Type = uint32;
};
template <>
struct UnsignedOf<8> {
  using Type = uint64;
};

// An element as memory holds it.
template <class T>
using Bits = typename UnsignedOf<sizeof(T)>::Type;

// Any byte but 0 is true.
template <class T>
KCD_INLINE T FromBits(Bits<T> bits) {
  if constexpr (Same<T, bool>) {
    return bits != 0;
  } else {
    return BitCast<T>(bits);
  }
}

template <class T, class Offset>
KCD_INLINE T LoadCoherent(const T* data, Offset offset) {
  return FromBits<T>(reinterpret_cast<const Bits<T>*>(data)[offset]);
}

// An element of a tensor that nothing writes while the kernel runs.
template <class T, class Offset>
KCD_INLINE T Load(const T* data, Offset offset) {
#ifdef __CUDACC__
  return FromBits<T>(__ldg(reinterpret_cast<const Bits<T>*>(data) + offset));
#else
  return LoadCoherent(data, offset);
#endif
}

}  // namespace op
}  // namespace kcd
