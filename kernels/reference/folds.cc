#include "kernels/reference/folds.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <optional>

namespace kcd::reference {
namespace {

using expr::Fold;
using expr::Op;

double Roundoff(DType dtype) { return (dtype == DType::kFloat64 ? DBL_EPSILON : FLT_EPSILON) / 2; }
double Largest(DType dtype) { return dtype == DType::kFloat64 ? DBL_MAX : FLT_MAX; }

// Each addition errs by a rounding of its partial sum. The worst case, n roundings of the sum of
// magnitudes, would hide a wrong sum of a long row. So this allows for a tree of additions, and for
// chains of up to 16 sqrt(n) of them as far as the partial sums of interleaved lanes do grow.
Bounds SumOfFloats(const Row& row, DType dtype) {
  std::array<double, 64> partial{}, peak{};
  long double sum = 0;
  double magnitude = 0, error = 0;
  size_t count = 0;
  std::optional<Bounds> unbounded;
  row([&](const Bounds& x) {
    if (x.nan || !std::isfinite(x.low.f) || !std::isfinite(x.high.f)) {
      unbounded = unbounded ? ApplyToBounds(Op::kAdd, dtype, std::array{*unbounded, x}) : x;
      return;
    }
    const size_t lane = count++ % partial.size();
    peak[lane] = std::max(peak[lane], std::abs(partial[lane] += x.Middle()));
    sum += x.Middle();
    magnitude += std::abs(x.Middle()) + x.Radius();
    error += x.Radius();
  });
  if (magnitude > Largest(dtype) / 2) return Bounds::Anything(dtype);
  const auto n = static_cast<double>(count);
  const double growth = std::accumulate(peak.begin(), peak.end(), 0.0);
  const double chain = std::min(16 * std::sqrt(n), 8192.0);
  error += Roundoff(dtype) * std::min((n + 1) * magnitude, 32 * magnitude + chain * growth);
  const Bounds finite = Bounds::Around(static_cast<double>(sum), error);
  return unbounded ? ApplyToBounds(Op::kAdd, dtype, std::array{finite, *unbounded}) : finite;
}

Bounds ProductOfFloats(const Row& row, DType dtype) {
  Bounds product = Bounds::Of({.f = 1});
  // Powers of two: the furthest that a partial product could go in some order.
  double up = 0, down = 0, count = 2;
  row([&](const Bounds& x) {
    product = ApplyToBounds(Op::kMul, DType::kFloat64, std::array{product, x});
    const double power = std::log2(std::abs(x.Middle()) + x.Radius());
    if (std::isfinite(power)) (power > 0 ? up : down) += std::abs(power);
    ++count;
  });
  if (std::max(up, down) > std::log2(Largest(dtype)) - 3) return Bounds::Anything(dtype);
  const Bounds error = Bounds::Around(1, std::expm1(2 * count * Roundoff(dtype)));
  return ApplyToBounds(Op::kMul, DType::kFloat64, std::array{product, error});
}

// The least and the greatest place that can win.
Bounds Place(const Row& row, DType dtype, bool greatest) {
  // NaN beats any number. A long double holds every int64.
  const auto rank = [&](const Bounds& x) {
    using Key = std::pair<bool, long double>;
    const auto key = [&](expr::Number end) {
      return Key(false,
                 (IsFloat(dtype) ? end.f : static_cast<long double>(end.i)) * (greatest ? 1 : -1));
    };
    const Key nan(true, 0);
    return std::pair(x.nan && x.IsPoint(dtype) ? nan : key(greatest ? x.low : x.high),
                     x.nan ? nan : key(greatest ? x.high : x.low));
  };
  std::optional<std::pair<bool, long double>> bar;
  int64_t place = 0, leader = 0;
  row([&](const Bounds& x) {
    if (const auto least = rank(x).first; !bar || least > *bar) bar = least, leader = place;
    ++place;
  });
  Bounds winners;
  place = 0;
  row([&](const Bounds& x) {
    const auto most = rank(x).second;
    if (most > bar || (most == bar && place <= leader)) winners.Include(expr::Number{.i = place});
    ++place;
  });
  return winners;
}

}  // namespace

Bounds FoldRow(Fold kind, DType dtype, const Row& row) {
  if (kind == Fold::kArgMax || kind == Fold::kArgMin)
    return Place(row, dtype, kind == Fold::kArgMax);
  if (IsFloat(dtype) && kind == Fold::kSum) return SumOfFloats(row, dtype);
  if (IsFloat(dtype) && kind == Fold::kProd) return ProductOfFloats(row, dtype);
  std::optional<Bounds> result;
  row([&](const Bounds& x) {
    result = result ? ApplyToBounds(expr::Info(kind).combine, dtype, std::array{*result, x}) : x;
  });
  return result.value_or(Bounds::Of({.i = kind == Fold::kProd || kind == Fold::kAll}));
}

}  // namespace kcd::reference
