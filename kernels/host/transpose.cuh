// Turns a rectangle of a transposed input on the host, in vector registers.

#pragma once

#include "kernels/device/scalar_types.cuh"

namespace kcd::host {

template <class Bits>
struct Square {
  enum : int { kSide = 16 / sizeof(Bits) };
  typedef Bits Vector __attribute__((vector_size(16), aligned(sizeof(Bits))));

  // The elements of one half of `a` and of `b`, in turn.
  template <int kStart, int... kLanes>
  static KCD_INLINE Vector Zip(Vector a, Vector b) {
    if constexpr (constexpr int kNext = sizeof...(kLanes); kNext < kSide) {
      return Zip<kStart, kLanes..., kStart + kNext / 2 + kNext % 2 * kSide>(a, b);
    } else {
#ifdef __clang__
      return __builtin_shufflevector(a, b, kLanes...);
#else
      return __builtin_shuffle(a, b, Vector{kLanes...});
#endif
    }
  }

  // Each round of zips moves one bit of an element's place from its row's number to its column's.
  static KCD_INLINE void Turn(Bits* to, int64 to_stride, const Bits* from, int64 from_stride) {
    Vector rows[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i)
      rows[i] = *reinterpret_cast<const Vector*>(from + i * from_stride);
#pragma GCC unroll 4
    for (int round = 1; round < kSide; round *= 2) {
      Vector zipped[kSide];
#pragma GCC unroll 8
      for (int i = 0; i < kSide / 2; ++i) {
        zipped[2 * i] = Zip<0>(rows[i], rows[i + kSide / 2]);
        zipped[2 * i + 1] = Zip<kSide / 2>(rows[i], rows[i + kSide / 2]);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) rows[i] = zipped[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) *reinterpret_cast<Vector*>(to + i * to_stride) = rows[i];
  }
};

// to[line * width + i] = from[i * stride + line]
template <class T>
KCD_NOINLINE void Transpose(T* to, const T* from, int64 stride, int width, int lines) {
  using Bits = op::Bits<T>;
  constexpr int kSide = Square<Bits>::kSide;
  int i = 0;
  for (; lines % kSide == 0 && i + kSide <= width; i += kSide) {
    for (int line = 0; line < lines; line += kSide) {
      Square<Bits>::Turn(reinterpret_cast<Bits*>(to + line * width + i), width,
                         reinterpret_cast<const Bits*>(from + i * stride + line), stride);
    }
  }
  for (; i < width; ++i) {
    for (int line = 0; line < lines; ++line) to[line * width + i] = from[i * stride + line];
  }
}

}  // namespace kcd::host
