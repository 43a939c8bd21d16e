#include "kernels/program/scatter.h"

#include <cmath>
#include <limits>

namespace kcd::program {
namespace {

using expr::Op;
using Origins = std::vector<Coordinate>;

// Every index is compared with every place that it could name, if that takes at most this many
// steps for each element of the larger tensor. It needs no atomics, and fuses with its users.
constexpr int kMostComparisons = 64;

Array ByComparing(const Array& terms, const Shape& shape, const Origins& from,
                  const std::vector<int>& picks, size_t places) {
  // With one pick from each row, the terms only need to be broadcast along it.
  if (places == 1 && picks.size() == 1 && terms.shape[picks[0]].Is(1) &&
      terms.shape.size() == shape.size() && from[picks[0]].index) {
    const Array place = Coordinates(*terms.graph, shape[picks[0]], 0, terms.rank() - picks[0]);
    const Array hit = Equal(from[picks[0]].index->As(place.dtype()), place);
    return {terms.graph, Where(hit, terms, terms.Constant(0)).node, shape};
  }
  // The places become further dimensions, after the terms' own.
  const int rank = terms.rank() + static_cast<int>(places);
  const auto widened = [&](const Array& x) {
    Shape longer = x.shape;
    longer.resize(longer.size() + places, 1);
    return Reshape(x, longer);
  };
  Array hit{terms.graph, terms.graph->nodes().Bool(true)};
  std::vector<int> order = picks;
  for (int dim = 0, next = terms.rank(); dim < std::ssize(shape); ++dim) {
    const std::optional<Array>& index = from[dim].index;
    order.push_back(index ? next++ : from[dim].dim);
    if (!index) continue;
    const Array place = Coordinates(*terms.graph, shape[dim], order.back(), rank);
    hit = Apply(Op::kAnd, hit, Equal(widened(*index).As(place.dtype()), place));
  }
  const Array total = Sum(Where(hit, widened(terms), terms.Constant(0)), picks);
  return Reshape(Permute(total, order), shape);
}

Array Atomically(expr::Fold kind, const Array& terms, const Shape& shape, const Origins& from) {
  Definition definition{.shape = shape, .dtype = terms.dtype(), .args = {terms}};
  definition.form = Scattered{kind, IndexedBy(from, definition.args)};
  return terms.graph->Define(std::move(definition));
}

// Integers add up to the same in any order. So each term becomes a fixed-point number, on a scale
// that suits the greatest term of its place, and with more bits than a float has.
Array InAnyOrder(const Array& terms, const Shape& shape, const Origins& from, SymInt count) {
  const Array zero = terms.Constant(0);
  const Array size = Apply(Op::kAbs, terms);
  const Array is_finite =
      Apply(Op::kLt, size, terms.Constant(std::numeric_limits<double>::infinity()));
  const auto sum = [&](const Array& x) { return Atomically(expr::Fold::kSum, x, shape, from); };

  // The exponents are made positive, since a scatter starts from 0.
  const Array offset = terms.Constant(1100);
  const Array exponent = Apply(Op::kMax, Apply(Op::kCeil, Apply(Op::kLog2, size)) + offset, zero);
  const Array greatest =
      Atomically(expr::Fold::kMax, Where(is_finite, exponent, zero).As(DType::kInt32), shape, from);
  // One bit is for the sign, and one for the logarithm's error.
  const Array bits = terms.graph->Integer(61 - BitWidth(count)).As(DType::kFloat64);
  // In two factors, since no double is large enough to lift the least ones.
  const auto scaled = [](const Array& x, const Array& power) {
    const Array half = Apply(Op::kFloor, power * power.Constant(0.5));
    return x * Apply(Op::kExp2, half) * Apply(Op::kExp2, power - half);
  };
  const auto power_of = [&](const Array& top) {
    return bits - (top.As(DType::kFloat64) - offset.As(DType::kFloat64));
  };

  const Array fixed = scaled(Where(is_finite, terms, zero).As(DType::kFloat64),
                             power_of(Gather(greatest, terms.shape, from)));
  const Array whole = Apply(Op::kRound, fixed);
  Array total = sum(whole.As(DType::kInt64)).As(DType::kFloat64);
  if (terms.dtype() == DType::kFloat64) {
    const Array unit = Apply(Op::kExp2, bits);
    total = total + sum(((fixed - whole) * unit).As(DType::kInt64)).As(DType::kFloat64) / unit;
  }
  // Infinities and NaNs give the same sum in any order.
  return scaled(total, Apply(Op::kNeg, power_of(greatest))).As(terms.dtype()) +
         sum(Where(is_finite, zero, terms));
}

}  // namespace

Array Scatter(const Array& terms, const Shape& shape, const Origins& from) {
  if (IsEmpty(terms.shape) || IsEmpty(shape)) return {terms.graph, terms.Constant(0).node, shape};
  std::vector<int> picks = AllDimensions(terms.shape.size());
  Shape places;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    std::erase(picks, from[dim].dim);
    if (from[dim].index) places.push_back(shape[dim]);
  }
  Shape picked;
  for (const int dim : picks) picked.push_back(terms.shape[dim]);
  if (Min(Product(picked), Product(places)) <= kMostComparisons) {
    return ByComparing(terms, shape, from, picks, places.size());
  }
  const Array total = IsFloat(terms.dtype()) && terms.graph->scatters_must_repeat()
                          ? InAnyOrder(terms, shape, from, Product(picked))
                          : Atomically(expr::Fold::kSum, terms, shape, from);
  return WithGradient(total, {terms},
                      [from, taken = terms.shape](const Array& g, const Array&, size_t) {
                        return Gather(g, taken, from);
                      });
}

}  // namespace kcd::program
