#include "kernels/expr/range.h"

#include <algorithm>
#include <bit>
#include <initializer_list>

namespace kcd::expr {
namespace {

using Wide = __int128;

template <class T>
constexpr Range kLimits = {std::numeric_limits<T>::min(), std::numeric_limits<T>::max()};

Range Hull(DType dtype, std::initializer_list<Wide> values) {
  const auto [min, max] = std::minmax(values);
  const Range all = RangeOf(dtype);
  if (min < all.min || max > all.max) return all;
  return {static_cast<int64_t>(min), static_cast<int64_t>(max)};
}

// The range of a function that is monotonic in each argument.
template <class Function>
Range Corners(DType dtype, Range a, Range b, Function f) {
  return Hull(dtype, {f(a.min, b.min), f(a.min, b.max), f(a.max, b.min), f(a.max, b.max)});
}

Range Truth(bool always, bool never) { return {always ? 1 : 0, never ? 0 : 1}; }

Wide Magnitude(Range a) { return std::max(-Wide{a.min}, Wide{a.max}); }

Wide FloorDiv(Wide a, Wide b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

// The least range [-2^n, 2^n) or [0, 2^n) that holds both, which no bitwise operation leaves.
Range BitHull(DType dtype, Range a, Range b) {
  const int64_t min = std::min(a.min, b.min);
  const int64_t largest = std::max({a.max, b.max, ~min});
  const Wide limit = Wide{1} << std::bit_width(static_cast<uint64_t>(largest));
  return Hull(dtype, {min < 0 ? -limit : 0, limit - 1});
}

Range OfDivision(Op op, DType dtype, Range a, Range b) {
  const Wide largest_remainder = std::max<Wide>(Magnitude(b) - 1, 0);
  if (op == Op::kFmod || (op == Op::kMod && a.min >= 0 && b.min >= 0)) {
    return Hull(dtype, {std::clamp<Wide>(a.min, -largest_remainder, 0),
                        std::clamp<Wide>(a.max, 0, largest_remainder)});
  }
  if (op == Op::kMod) {
    return Hull(dtype, {std::min<Wide>(Wide{b.min} + 1, 0), std::max<Wide>(Wide{b.max} - 1, 0)});
  }
  if (!b.Contains(0)) {
    if (op == Op::kFloorDiv) return Corners(dtype, a, b, FloorDiv);
    return Corners(dtype, a, b, [](Wide x, Wide y) { return x / y; });
  }
  if (b.min == 0) return Hull(dtype, {a.min, a.max, 0});
  return Hull(dtype, {-Magnitude(a), Magnitude(a)});
}

}  // namespace

Range RangeOf(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return {0, 1};
    case DType::kUint8:
      return kLimits<uint8_t>;
    case DType::kInt8:
      return kLimits<int8_t>;
    case DType::kInt16:
      return kLimits<int16_t>;
    case DType::kInt32:
      return kLimits<int32_t>;
    default:
      return {};
  }
}

Range RangeOf(Op op, DType dtype, std::span<const Range> args) {
  const Range a = args.front();
  const Range b = args.back();
  const bool same_value = a.min == a.max && a == b;
  const bool disjoint = a.max < b.min || b.max < a.min;
  const Range shifts = {0, 8 * SizeOf(dtype) - 1};
  switch (op) {
    case Op::kCast:
      if (dtype == DType::kBool) return Truth(!a.Contains(0), a == Range{0, 0});
      return Hull(dtype, {a.min, a.max});
    case Op::kSelect:
      if (a.min == a.max) return a.min != 0 ? args[1] : b;
      return Hull(dtype, {args[1].min, args[1].max, b.min, b.max});
    case Op::kEq:
      return Truth(same_value, disjoint);
    case Op::kNe:
      return Truth(disjoint, same_value);
    case Op::kLt:
      return Truth(a.max < b.min, a.min >= b.max);
    case Op::kLe:
      return Truth(a.max <= b.min, a.min > b.max);
    case Op::kNot: {
      const Wide ones = RangeOf(dtype).min == 0 ? RangeOf(dtype).max : -1;
      return Hull(dtype, {ones - a.min, ones - a.max});
    }
    case Op::kAnd:
      if (dtype == DType::kBool) return {a.min & b.min, a.max & b.max};
      if (a.min >= 0 && b.min >= 0) return {0, std::min(a.max, b.max)};
      if (a.min >= 0 || b.min >= 0) return {0, a.min >= 0 ? a.max : b.max};
      return BitHull(dtype, a, b);
    case Op::kOr:
      if (dtype == DType::kBool) return {a.min | b.min, a.max | b.max};
      return BitHull(dtype, a, b);
    case Op::kXor:
      if (dtype == DType::kBool && a.min == a.max && b.min == b.max) {
        return Truth(disjoint, same_value);
      }
      return BitHull(dtype, a, b);
    case Op::kShiftLeft:
      if (!b.Within(shifts)) return RangeOf(dtype);
      return Corners(dtype, a, b, [](Wide x, Wide y) { return x * (Wide{1} << y); });
    case Op::kShiftRight:
      if (!b.Within(shifts)) return Hull(dtype, {a.min, a.max, 0, a.min < 0 ? -1 : 0});
      return Corners(dtype, a, b, [](Wide x, Wide y) { return x >> y; });
    case Op::kNeg:
      return Hull(dtype, {-Wide{a.min}, -Wide{a.max}});
    case Op::kAbs:
      return Hull(dtype, {std::max<Wide>({a.min, -Wide{a.max}, 0}), Magnitude(a)});
    case Op::kAdd:
      return Corners(dtype, a, b, [](Wide x, Wide y) { return x + y; });
    case Op::kSub:
      return Corners(dtype, a, b, [](Wide x, Wide y) { return x - y; });
    case Op::kMul:
      return Corners(dtype, a, b, [](Wide x, Wide y) { return x * y; });
    case Op::kMin:
      return {std::min(a.min, b.min), std::min(a.max, b.max)};
    case Op::kMax:
      return {std::max(a.min, b.min), std::max(a.max, b.max)};
    case Op::kFloorDiv:
    case Op::kMod:
    case Op::kTruncDiv:
    case Op::kFmod:
      return OfDivision(op, dtype, a, b);
    default:
      return RangeOf(dtype);
  }
}

}  // namespace kcd::expr
