// The ways to fold many values into one (expr::Fold). Like scalar.cuh, it serves the host too.
//
// Each has a State, which starts as Identity(), takes values by Add and other states by Merge, and
// ends in Result. The order changes nothing but a float's rounding, and the sign of a zero.

#pragma once

#include "kernels/device/scalar_basic.cuh"

namespace kcd::fold {

template <class T>
KCD_INLINE T Greatest() {
  if constexpr (op::Real<T>) {
    return op::Infinity<T>();
  } else if constexpr (op::Same<T, bool> || op::Same<T, uint8>) {
    return static_cast<T>(255);
  } else {
    return static_cast<T>(~uint64{0} >> (65 - 8 * sizeof(T)));
  }
}

template <class T>
KCD_INLINE T Least() {
  if constexpr (op::Real<T>) {
    return -op::Infinity<T>();
  } else if constexpr (op::Same<T, bool> || op::Same<T, uint8>) {
    return 0;
  } else {
    return -Greatest<T>() - 1;
  }
}

// A fold whose state is a value.
template <class Self, class T>
struct Plain {
  using State = T;
  template <class Index>
  static KCD_INLINE T Add(T state, T value, Index /*position*/) {
    return Self::Merge(state, value);
  }
  static KCD_INLINE T Result(T state) { return state; }
};

template <class T>
struct Sum : Plain<Sum<T>, T> {
  static KCD_INLINE T Identity() { return 0; }
  static KCD_INLINE T Merge(T a, T b) {
    if constexpr (op::Real<T>) {
      return a + b;
    } else {
      return op::Add(a, b);
    }
  }
};

template <class T>
struct Prod : Plain<Prod<T>, T> {
  static KCD_INLINE T Identity() { return 1; }
  static KCD_INLINE T Merge(T a, T b) { return op::Mul(a, b); }
};

// A float's product keeps its exponent apart, so that no order of the factors can take it out of
// range on the way.
template <op::Real T>
struct Prod<T> {
  struct State {
    // From 1 to 2 in magnitude, unless it is 0, infinite or NaN.
    T value;
    int32 exponent;
  };

  static KCD_INLINE State Identity() { return {1, 0}; }
  static KCD_INLINE State Merge(State a, State b) {
    return Split(op::Mul(a.value, b.value), a.exponent + b.exponent);
  }
  template <class Index>
  static KCD_INLINE State Add(State state, T value, Index /*position*/) {
    // A subnormal number has no exponent to take off.
    const int32 lift = op::Abs(value) < Power(1 - kBias) ? 64 : 0;
    return Merge(state, Split(op::Mul(value, Power(lift)), -lift));
  }
  static KCD_INLINE T Result(State state) {
    const int32 exponent = Bounded(state.exponent, 2 * (kBias - 1));
    return op::Mul(op::Mul(state.value, Power(exponent / 2)), Power(exponent - exponent / 2));
  }

 private:
  using Bits = op::Bits<T>;
  enum : int32 { kFractionBits = sizeof(T) == 4 ? 23 : 52, kBias = sizeof(T) == 4 ? 127 : 1023 };

  static KCD_INLINE int32 Bounded(int32 n, int32 most) { return op::Max(op::Min(n, most), -most); }
  static KCD_INLINE T Power(int32 exponent) {
    return op::BitCast<T>(static_cast<Bits>(exponent + kBias) << kFractionBits);
  }
  static KCD_INLINE State Split(T value, int32 exponent) {
    const Bits bits = op::BitCast<Bits>(value);
    const auto field = static_cast<int32>(bits >> kFractionBits & (2 * kBias + 1));
    const int32 own = field == 0 || field == 2 * kBias + 1 ? 0 : field - kBias;
    return {op::BitCast<T>(bits - (static_cast<Bits>(own) << kFractionBits)),
            Bounded(exponent + own, 1 << 29)};
  }
};

template <class T>
struct Max : Plain<Max<T>, T> {
  static KCD_INLINE T Identity() { return Least<T>(); }
  static KCD_INLINE T Merge(T a, T b) { return op::Max(a, b); }
};

template <class T>
struct Min : Plain<Min<T>, T> {
  static KCD_INLINE T Identity() { return Greatest<T>(); }
  static KCD_INLINE T Merge(T a, T b) { return op::Min(a, b); }
};

template <class T>
struct Any : Plain<Any<T>, T> {
  static KCD_INLINE T Identity() { return 0; }
  static KCD_INLINE T Merge(T a, T b) { return a | b; }
};

template <class T>
struct All : Plain<All<T>, T> {
  static KCD_INLINE T Identity() { return true; }
  static KCD_INLINE T Merge(T a, T b) { return a & b; }
};

// NaN beats any number, and the earlier position wins a tie.
template <class T, class Index, bool kGreatest>
struct Arg {
  struct State {
    T value;
    Index position;
  };

  static KCD_INLINE State Identity() {
    return {kGreatest ? Least<T>() : Greatest<T>(), Greatest<Index>()};
  }
  static KCD_INLINE State Merge(State a, State b) {
    const bool a_nan = a.value != a.value;
    const bool b_nan = b.value != b.value;
    const bool better = (kGreatest ? b.value > a.value : b.value < a.value) | (b_nan & !a_nan);
    const bool tie = (a.value == b.value) | (a_nan & b_nan);
    const bool take = better | (tie & (b.position < a.position));
    return {take ? b.value : a.value, take ? b.position : a.position};
  }
  static KCD_INLINE State Add(State state, T value, Index position) {
    return Merge(state, {value, position});
  }
  static KCD_INLINE int64 Result(State state) { return state.position; }
};

template <class T, class Index>
using ArgMax = Arg<T, Index, true>;
template <class T, class Index>
using ArgMin = Arg<T, Index, false>;

}  // namespace kcd::fold
