#include "kernels/reference/bounds.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "kernels/expr/interpreter.h"
#include "kernels/expr/range.h"

namespace kcd::reference {
namespace {

using expr::Number;
using expr::Op;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
// Twice the most that CUDA's math library and glibc's allow themselves.
constexpr double kLibraryUlps = 8;

bool Below(double a, double b) { return a < b || (a == b && std::signbit(a) && !std::signbit(b)); }

double Magnitude(const Bounds& x) { return std::max(std::abs(x.low.f), std::abs(x.high.f)); }

// The points at which a function can be greatest or least. All but the periodic ones are monotonic
// between them.
class Probes {
 public:
  explicit Probes(const Bounds& x) {
    if (x.nan) Add(kNan);
    if (x.low.f > x.high.f) return;
    Add(x.low.f);
    if (!Below(x.low.f, x.high.f)) return;
    Add(x.high.f);
    for (const double turn : {-1.0, -0.0, 0.0, 1.0}) {
      if (Below(x.low.f, turn) && Below(turn, x.high.f)) Add(turn);
    }
  }

  std::span<const double> all() const { return {points_.data(), count_}; }

 private:
  void Add(double point) { points_[count_++] = point; }

  std::array<double, 7> points_;
  size_t count_ = 0;
};

template <class Function>
Bounds Hull(const Bounds& a, const Bounds& b, bool same, const Function& function) {
  Bounds result;
  const Probes first(a);
  const Probes second(b);
  for (const double x : first.all()) {
    for (const double y : same ? std::span(&x, 1) : second.all()) result.Include(function(x, y));
  }
  return result;
}

// No error changes a result's sign, unless `crosses_zero`.
void Widen(Bounds& x, double relative, double absolute, bool crosses_zero = false) {
  if (x.low.f > x.high.f) return;
  const auto move = [&](double& end, double direction) {
    // What overflows may also stop just short of that.
    const double from = std::isinf(end) && end * direction < 0 ? std::copysign(DBL_MAX, end) : end;
    const double to = from + direction * (std::abs(from) * relative + absolute);
    end = crosses_zero || std::signbit(to) == std::signbit(from) ? to : std::copysign(0.0, from);
  };
  // An infinite argument gives an exact infinity, as in a score of -inf.
  if (x.low.f == x.high.f && std::isinf(x.low.f)) return;
  move(x.low.f, -1);
  move(x.high.f, 1);
}

// Outwards, so that the unrounded value, which a fused multiply-add goes on with, stays inside.
void RoundToFloat32(Bounds& x) {
  if (x.low.f > x.high.f) return;
  auto low = static_cast<float>(x.low.f);
  auto high = static_cast<float>(x.high.f);
  if (low > x.low.f) low = std::nextafter(low, -HUGE_VALF);
  if (high < x.high.f) high = std::nextafter(high, HUGE_VALF);
  x.low.f = low;
  x.high.f = high;
}

void AllowForApproximation(Op op, const Bounds& a, const Bounds& b, Forms forms, Bounds& result) {
  if (forms == Forms::kNone || !expr::Info(op).has_approximate_form ||
      (forms == Forms::kQuotients && op != Op::kDiv && op != Op::kSigmoid)) {
    return;
  }
  const auto subnormal = [](const Bounds& x) { return Magnitude(x) > 0 && Magnitude(x) < FLT_MIN; };
  if (subnormal(a) || subnormal(b) || (op == Op::kDiv && Magnitude(b) > 0x1p126)) {
    result = Bounds::Anything(DType::kFloat32);
  } else if (op == Op::kTanh) {
    Widen(result, 0x1p-11, FLT_MIN);
  } else if (op == Op::kLog || op == Op::kLog2) {
    Widen(result, 0x1p-21, 0x1p-22, /*crosses_zero=*/true);
  } else {
    const double scaling = op == Op::kExp || op == Op::kSigmoid ? std::min(Magnitude(a), 128.0) : 0;
    Widen(result, (4 + 1.5 * scaling) * FLT_EPSILON, FLT_MIN);
  }
}

// Quotients and square roots are rounded as IEEE 754 says.
bool IsFromLibrary(Op op) {
  return expr::IsLong(op) && !expr::Info(op).divides && op != Op::kDiv && op != Op::kSqrt;
}

// What Hull misses of a function that is not monotonic between the probes.
void AllowForTurns(Op op, DType dtype, const Bounds& a, const Bounds& b, Bounds& result) {
  if (a.IsPoint(dtype) && b.IsPoint(dtype)) return;
  const double width = 2 * a.Radius();
  if (op == Op::kSin || op == Op::kCos) {
    const double bulge = width * width / 8;
    result.low.f = width < 4 ? std::max(result.low.f - bulge, -1.0) : -1;
    result.high.f = width < 4 ? std::min(result.high.f + bulge, 1.0) : 1;
  } else if (op == Op::kMod || op == Op::kFmod) {
    const Bounds quotient =
        Hull(a, b, false, [](double x, double y) { return Number{.f = x / y}; });
    if (quotient.nan || !(std::ceil(quotient.low.f) > quotient.high.f)) {
      result.Include(Bounds::Around(0, Magnitude(b)));
    }
  } else if ((op == Op::kTan && (width > 1 || std::tan(a.low.f) > std::tan(a.high.f))) ||
             (op == Op::kPow && a.low.f < 0 && !b.IsPoint(dtype))) {
    result = Bounds::Anything(dtype);
  }
}

Bounds ApplyToFloats(Op op, DType dtype, const Bounds& a, const Bounds& b, bool same, Forms forms) {
  const auto in = [op](DType precision) {
    return [=](double x, double y) {
      return expr::Evaluate(op, precision, std::array{Number{.f = x}, Number{.f = y}});
    };
  };
  Bounds result = Hull(a, b, same, in(DType::kFloat64));
  // A NaN may have either sign.
  if (b.nan && (op == Op::kSignbit || op == Op::kCopysign)) {
    result.Include(Hull(op == Op::kSignbit ? Bounds::Of({.f = -1}) : a, Bounds::Of({.f = -1}),
                        false, in(DType::kFloat64)));
  }
  const bool overlap = a.low.f <= b.high.f && b.low.f <= a.high.f;
  if (expr::GivesBool(op)) {
    if ((op == Op::kEq || op == Op::kNe) && overlap) result.Include(Number{.i = op == Op::kEq});
    return result;
  }
  // These round a quotient on the way.
  if (op == Op::kFloorDiv || op == Op::kTruncDiv) result.Include(Hull(a, b, same, in(dtype)));
  // Of two zeros, these may give either.
  if (overlap && (op == Op::kMin || op == Op::kMax || op == Op::kClampMin || op == Op::kClampMax))
    result.Include(Hull(b, a, same, in(dtype)));
  AllowForTurns(op, dtype, a, b, result);
  if (dtype == DType::kFloat64) {
    if (IsFromLibrary(op)) Widen(result, kLibraryUlps * DBL_EPSILON, DBL_MIN);
    return result;
  }
  if (IsFromLibrary(op)) Widen(result, kLibraryUlps * FLT_EPSILON, FLT_MIN);
  AllowForApproximation(op, a, b, forms, result);
  RoundToFloat32(result);
  return result;
}

Bounds OfRange(expr::Range range) { return {{.i = range.min}, {.i = range.max}}; }

}  // namespace

Bounds Bounds::Of(Number value) {
  Bounds bounds;
  bounds.Include(value);
  return bounds;
}

Bounds Bounds::Around(double value, double error) {
  if (!std::isfinite(value) || !std::isfinite(error)) return Anything(DType::kFloat64);
  return {{.f = value - error}, {.f = value + error}};
}

Bounds Bounds::Anything(DType dtype) {
  if (IsFloat(dtype)) return {{.f = -kInfinity}, {.f = kInfinity}, true};
  return OfRange(expr::RangeOf(dtype));
}

void Bounds::Include(Number value) { Include({value, value, std::isnan(value.f)}); }

void Bounds::Include(const Bounds& other) {
  low.i = std::min(low.i, other.low.i);
  high.i = std::max(high.i, other.high.i);
  if (Below(other.low.f, low.f)) low.f = other.low.f;
  if (Below(high.f, other.high.f)) high.f = other.high.f;
  nan |= other.nan;
}

bool Bounds::Holds(Number value, DType dtype) const {
  if (!IsFloat(dtype)) return low.i <= value.i && value.i <= high.i;
  return std::isnan(value.f) ? nan : low.f <= value.f && value.f <= high.f;
}

bool Bounds::IsPoint(DType dtype) const {
  if (!IsFloat(dtype)) return low.i == high.i;
  return nan ? low.f > high.f : !Below(low.f, high.f);
}

Bounds CastBounds(const Bounds& value, DType from, DType to) {
  if (value.IsPoint(from)) {
    return Bounds::Of(expr::Convert(value.nan ? Number{.f = kNan} : value.low, from, to));
  }
  Bounds result;
  if (IsFloat(from)) {
    const auto converted = [&](DType dtype) {
      return Hull(value, value, true,
                  [&](double x, double) { return expr::Convert({.f = x}, from, dtype); });
    };
    result = converted(to);
    // The narrow integers wrap.
    const Bounds wide = IsInteger(to) && to < DType::kInt32 ? converted(DType::kInt64) : result;
    const bool wraps =
        IsInteger(to) && !expr::Range{wide.low.i, wide.high.i}.Within(expr::RangeOf(to));
    return wraps ? Bounds::Anything(to) : result;
  }
  if (!IsFloat(to) && !expr::Range{value.low.i, value.high.i}.Within(expr::RangeOf(to))) {
    return Bounds::Anything(to);
  }
  result.Include(expr::Convert(value.low, from, to));
  result.Include(expr::Convert(value.high, from, to));
  return result.nan ? Bounds::Anything(to) : result;
}

Bounds ApplyToBounds(Op op, DType dtype, std::span<const Bounds> args, bool same, Forms forms) {
  const Bounds& a = args.front();
  const Bounds& b = args.back();
  if (op == Op::kSelect) {
    Bounds result;
    if (a.high.i != 0) result.Include(args[1]);
    if (a.low.i == 0) result.Include(b);
    return result;
  }
  if (IsFloat(dtype)) return ApplyToFloats(op, dtype, a, b, same || args.size() == 1, forms);
  if (a.IsPoint(dtype) && b.IsPoint(dtype)) {
    return Bounds::Of(expr::Evaluate(op, dtype, std::array{a.low, b.low}));
  }
  const std::array ranges = {expr::Range{a.low.i, a.high.i}, expr::Range{b.low.i, b.high.i}};
  return OfRange(expr::RangeOf(op, expr::GivesBool(op) ? DType::kBool : dtype,
                               std::span(ranges).first(args.size())));
}

}  // namespace kcd::reference
