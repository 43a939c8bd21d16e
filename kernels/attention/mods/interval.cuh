// Interval arithmetic on integers and bools, which bounds a mask over a tile at run time.
//
// A result holds the true value of the operation for all arguments within their intervals. Fit then
// accounts for the wrapping of the node's dtype. Tests also compile this header for the CPU.

#pragma once

namespace kcd::interval {

struct Interval {
  long long low;
  long long high;

  bool Is(long long value) const { return low == value && high == value; }
  bool Within(long long min, long long max) const { return low >= min && high <= max; }
};

constexpr long long kMax = 0x7fffffffffffffff;

inline Interval Anything() { return {-kMax - 1, kMax}; }
inline Interval Exactly(long long value) { return {value, value}; }
inline long long Lesser(long long a, long long b) { return a < b ? a : b; }
inline long long Greater(long long a, long long b) { return a < b ? b : a; }
inline Interval Hull(Interval a, Interval b) {
  return {Lesser(a.low, b.low), Greater(a.high, b.high)};
}

inline Interval Fit(Interval a, long long min, long long max) {
  return a.Within(min, max) ? a : Interval{min, max};
}

// Whether sums, or products, of such values fit an int64.
inline bool Summable(Interval a) { return a.Within(-kMax / 2, kMax / 2); }
inline bool Small(Interval a) { return a.Within(-(1LL << 31), 1LL << 31); }

inline Interval Add(Interval a, Interval b) {
  return Summable(a) && Summable(b) ? Interval{a.low + b.low, a.high + b.high} : Anything();
}
inline Interval Neg(Interval a) { return Summable(a) ? Interval{-a.high, -a.low} : Anything(); }
inline Interval Sub(Interval a, Interval b) { return Add(a, Neg(b)); }

inline Interval Mul(Interval a, Interval b) {
  if (!Small(a) || !Small(b)) return Anything();
  return Hull(Hull(Exactly(a.low * b.low), Exactly(a.low * b.high)),
              Hull(Exactly(a.high * b.low), Exactly(a.high * b.high)));
}

inline Interval Abs(Interval a) {
  if (!Summable(a)) return Anything();
  return {Greater(0, Greater(a.low, -a.high)), Greater(a.high, -a.low)};
}

inline Interval Min(Interval a, Interval b) {
  return {Lesser(a.low, b.low), Lesser(a.high, b.high)};
}
inline Interval Max(Interval a, Interval b) {
  return {Greater(a.low, b.low), Greater(a.high, b.high)};
}

inline Interval FloorDiv(Interval a, Interval b) {
  if (!Summable(a) || b.low != b.high || b.low <= 0) return Anything();
  const auto divide = [&](long long x) { return x / b.low - (x % b.low < 0 ? 1 : 0); };
  return {divide(a.low), divide(a.high)};
}

inline Interval Mod(Interval a, Interval b) {
  if (b.low <= 0) return Anything();
  const Interval quotient = FloorDiv(a, b);
  if (quotient.low != quotient.high) return {0, b.high - 1};
  return {a.low - quotient.low * b.low, a.high - quotient.low * b.low};
}

inline Interval Truth(bool surely, bool possibly) { return {surely ? 1 : 0, possibly ? 1 : 0}; }
inline Interval Lt(Interval a, Interval b) { return Truth(a.high < b.low, a.low < b.high); }
inline Interval Le(Interval a, Interval b) { return Truth(a.high <= b.low, a.low <= b.high); }
inline Interval Eq(Interval a, Interval b) {
  return Truth(a.Is(b.low) && b.Is(a.low), a.low <= b.high && b.low <= a.high);
}
// For bools alone.
inline Interval Not(Interval a) { return {1 - a.high, 1 - a.low}; }
inline Interval Ne(Interval a, Interval b) { return Not(Eq(a, b)); }
inline Interval NonZero(Interval a) { return Ne(a, Exactly(0)); }

inline Interval And(Interval a, Interval b) {
  if (a.Within(0, 1) && b.Within(0, 1)) return Min(a, b);
  return a.low >= 0 && b.low >= 0 ? Interval{0, Lesser(a.high, b.high)} : Anything();
}

inline Interval Or(Interval a, Interval b) {
  if (a.Within(0, 1) && b.Within(0, 1)) return Max(a, b);
  if (!a.Within(0, kMax / 2) || !b.Within(0, kMax / 2)) return Anything();
  return {Greater(a.low, b.low), a.high + b.high};
}

inline Interval Select(Interval condition, Interval a, Interval b) {
  if (condition.Is(1)) return a;
  return condition.Is(0) ? b : Hull(a, b);
}

}  // namespace kcd::interval
