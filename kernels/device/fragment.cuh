// Matrices in the registers of a warp, laid out as mma.sync and wgmma both want them.
//
// A warp holds 16 rows. An accumulator of N columns is float[N / 2] in each lane, and element i is
// at row FragmentRow(i / 2 % 2), column FragmentColumn(i). Packing its elements in pairs gives the
// left operand of the next product, four registers for each 16 columns.

#pragma once

#include "kernels/device/scalar.cuh"
#include "kernels/device/warp.cuh"

namespace kcd {

template <class T>
constexpr bool kIsHalf = false;
template <>
constexpr bool kIsHalf<Half> = true;

inline int FragmentRow(int half) { return Lane() / 4 + 8 * half; }
// How far element i is to the right of element 0.
constexpr int ColumnInLane(int i) { return i / 4 * 8 + i % 2; }
inline int FragmentColumn(int i) { return Lane() % 4 * 2 + ColumnInLane(i); }

// Two floats, rounded to the 16-bit type T.
template <class T>
unsigned Pack(float low, float high) {
  unsigned pair;
  if constexpr (kIsHalf<T>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The first or the second of such a pair.
template <class T>
float Unpack(unsigned pair, int which) {
  if constexpr (kIsHalf<T>) {
    return op::Cast<float>(op::BitCast<T>(static_cast<unsigned short>(pair >> 16 * which)));
  } else {
    return __uint_as_float(which == 0 ? pair << 16 : pair & 0xffff0000);
  }
}

template <class T, int kPairs>
void PackFragment(const float (&from)[2 * kPairs], unsigned (&to)[kPairs]) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) to[i] = Pack<T>(from[2 * i], from[2 * i + 1]);
}

template <int kCount>
void Clear(float (&fragment)[kCount]) {
#pragma unroll
  for (float& element : fragment) element = 0;
}

template <int kCount>
void ScaleRows(float (&fragment)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) fragment[i] *= factor[i / 2 % 2];
}

// Move four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix
// l / 8.
template <bool kTransposed = false>
void LoadMatrices(unsigned shared, unsigned* to) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared)
                 : "memory");
  }
}
// From Hopper on.
inline void StoreMatrices(unsigned shared, const unsigned* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

}  // namespace kcd
