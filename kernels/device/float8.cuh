// Conversions of float8_e4m3fn to the 16-bit floats, which are all exact.

#pragma once

#include "kernels/device/fragment.cuh"

namespace kcd {

// The two low bytes of `bytes`, as a pair of T.
template <class T>
unsigned WidenPair(unsigned bytes) {
#if __CUDA_ARCH__ >= 890
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16>(bytes)));
  if constexpr (kIsHalf<T>) return pair;
  return Pack<T>(op::Widen(Half{static_cast<uint16>(pair)}),
                 op::Widen(Half{static_cast<uint16>(pair >> 16)}));
#else
  return Pack<T>(op::Widen(Float8E4M3{static_cast<uint8>(bytes)}),
                 op::Widen(Float8E4M3{static_cast<uint8>(bytes >> 8)}));
#endif
}

}  // namespace kcd
