// Passes a mod's Row or Column (staged.h) between lanes. Each function is for a whole warp.

#pragma once

#include "kernels/device/scalar_types.cuh"
#include "kernels/device/warp.cuh"

namespace kcd {

template <class T>
op::Bits<T> BitsOfLane(T term, int lane) {
  // A shuffle takes nothing narrower than an int.
  return __shfl_sync(kAllLanes, op::BitCast<op::Bits<T>>(term) | 0U, lane);
}

template <class Terms>
Terms TermsOfLane(Terms terms, int lane) {
  terms.Each([&]<class T>(T& term) { term = op::BitCast<T>(BitsOfLane(term, lane)); });
  return terms;
}

// Terms are compared by their bits, since a mod can tell 0 from -0.
template <class Terms>
bool DiffersFromLane(Terms terms, int lane) {
  bool differs = false;
  terms.Each([&]<class T>(T term) {
    differs |= op::BitCast<op::Bits<T>>(term) != BitsOfLane(term, lane);
  });
  return differs;
}

}  // namespace kcd
