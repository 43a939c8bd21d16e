// Evaluates expressions in float64, on intervals that hold every value that a right kernel can
// have.
//
// A fixed tolerance would be too tight after a cancellation or at a step, such as `x > y` where the
// two are a rounding apart, and too loose everywhere else.

#pragma once

#include <limits>
#include <span>

#include "kernels/expr/ops.h"

namespace kcd::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Both ends are included, and -0.0 counts as less than 0.0. The default holds no number.
struct Bounds {
  expr::Number low{.i = std::numeric_limits<int64_t>::max(), .f = kInfinity};
  expr::Number high{.i = std::numeric_limits<int64_t>::min(), .f = -kInfinity};
  // Whether a float may also be NaN.
  bool nan = false;

  static Bounds Of(expr::Number value);
  static Bounds Around(double value, double error);
  static Bounds Anything(DType dtype);

  void Include(expr::Number value);
  void Include(const Bounds& other);
  // Here zeros of either sign are alike.
  bool Holds(expr::Number value, DType dtype) const;
  bool IsPoint(DType dtype) const;

  // For floats. An infinite point has radius 0.
  double Middle() const { return low.f == high.f ? low.f : low.f / 2 + high.f / 2; }
  double Radius() const { return low.f == high.f ? 0 : high.f / 2 - low.f / 2; }
};

// Which approximate float32 forms a kernel may use (docs/expressions.md).
enum class Forms : uint8_t { kNone, kQuotients, kAll };

Bounds CastBounds(const Bounds& value, DType from, DType to);

// For any other operation but a leaf or a load. `dtype` is that of its last argument, and `same`
// says that its two arguments are one value.
Bounds ApplyToBounds(expr::Op op, DType dtype, std::span<const Bounds> args, bool same = false,
                     Forms forms = Forms::kNone);

}  // namespace kcd::reference
