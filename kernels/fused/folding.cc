#include "kernels/fused/folding.h"

#include <cmath>
#include <limits>
#include <utility>

namespace kcd::fused {
namespace {

using expr::Fold;
using expr::Op;
using ir::Intrinsic;
using ir::Value;
using Form = Folded::Form;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

int GreatestExponent(DType dtype) { return dtype == DType::kFloat32 ? 127 : 1023; }

Value Bounded(Value n, int most) { return Max(Min(n, most), -most); }

}  // namespace

State Either(Value condition, const State& if_true, const State& if_false) {
  State state;
  for (size_t i = 0; i < if_true.size(); ++i) {
    state.push_back(Select(condition, if_true[i], if_false[i]));
  }
  return state;
}

Value FiniteOrZero(Value x) {
  return Select(Apply(Op::kAbs, x) == x.Float(kInfinity), x.Int(0), x);
}

Folding::Folding(ir::Builder& builder, const Body& body, const Folded& fold, bool wide)
    : builder_(&builder),
      fold_(fold),
      element_(body.graph[fold.input].dtype),
      dtype_(SizeOf(element_) < 4 ? DType::kInt32 : element_),
      position_(body.graph[body.position].dtype) {
  if (wide && fold.kind == Fold::kSum && dtype_ == DType::kFloat32) dtype_ = DType::kFloat64;
}

Value Folding::IdentityOfKind() const {
  const Value zero = builder_->Int(0, dtype_);
  const expr::Range range = expr::RangeOf(dtype_);
  switch (expr::Info(fold_.kind).combine) {
    case Op::kMax:
      return IsFloat(dtype_) ? zero.Float(-kInfinity) : zero.Int(range.min);
    case Op::kMin:
      return IsFloat(dtype_) ? zero.Float(kInfinity) : zero.Int(range.max);
    case Op::kMul:
    case Op::kAnd:
      return zero.Int(1);
    default:
      return zero;
  }
}

State Folding::Identity() const {
  const Value value = IdentityOfKind();
  if (fold_.form == Form::kExponentials) return {value.Float(-kInfinity), value};
  // The mean, the squares and the count.
  if (fold_.form == Form::kMoments) return {value, value, value};
  if (IsFloatProduct()) return {value, builder_->Int(0)};
  if (!expr::Info(fold_.kind).gives_position) return {value};
  return {value, builder_->Int(expr::RangeOf(position_).max, position_)};
}

// A float's product keeps its exponent apart, so that no order of the factors can take it out of
// range on the way.
State Folding::Normalised(Value product, Value exponent) const {
  const Value own = builder_->Pure(Intrinsic::kExponent, DType::kInt32, {product});
  return {builder_->Pure(Intrinsic::kFraction, dtype_, {product}),
          Bounded(exponent + own, 1 << 29)};
}

State Folding::Of(Value element, Value position) const {
  const Value x = element.As(dtype_);
  if (expr::Info(fold_.kind).gives_position) return {x, position};
  if (!IsFloatProduct()) return {x};
  // A subnormal number has no exponent to take off.
  constexpr int kLift = 64;
  const Value tiny = Apply(Op::kAbs, x) < x.Float(std::ldexp(1.0, 1 - GreatestExponent(dtype_)));
  return Normalised(x * Select(tiny, x.Float(std::ldexp(1.0, kLift)), x.Int(1)),
                    Select(tiny, builder_->Int(-kLift), builder_->Int(0)));
}

State Folding::Add(const State& state, Value element, Value position) const {
  if (fold_.form == Form::kExponentials) {
    // The error grows with the argument, and so is large only in terms that the sum loses.
    const Value term = Apply(Op::kExp, element - FiniteOrZero(state[0]));
    return {state[0], state[1] + builder_->Approximate(term)};
  }
  if (fold_.form == Form::kMoments) {
    // Welford's update. The reciprocal of 1 is exact, so equal elements have no deviation.
    const Value count = state[2] + 1;
    const Value deviation = element - state[0];
    const Value mean = state[0] + builder_->Approximate(deviation / count);
    return {mean, state[1] + deviation * (element - mean), count};
  }
  return Merge(state, Of(element, position));
}

// NaN beats any number, and the earlier position wins a tie.
State Folding::MergePositions(const State& a, const State& b) const {
  const Value a_nan = a[0] != a[0];
  const Value b_nan = b[0] != b[0];
  const Value better = (fold_.kind == Fold::kArgMax ? a[0] < b[0] : b[0] < a[0]) | (b_nan & !a_nan);
  const Value tie = (a[0] == b[0]) | (a_nan & b_nan);
  return Either(better | (tie & (b[1] < a[1])), b, a);
}

State Folding::MergeMoments(const State& a, const State& b) const {
  const Value count = a[2] + b[2];
  const Value gap = b[0] - a[0];
  const Value step = gap * builder_->Approximate(b[2] / count);
  const State both = {a[0] + step, a[1] + b[1] + gap * step * a[2], count};
  return Either(b[2] == 0, a, Either(a[2] == 0, b, both));
}

State Folding::Merge(const State& a, const State& b) const {
  if (fold_.form == Form::kExponentials) {
    const Value greatest = Max(a[0], b[0]);
    const Value shift = FiniteOrZero(greatest);
    return {greatest, a[1] * Apply(Op::kExp, a[0] - shift) + b[1] * Apply(Op::kExp, b[0] - shift)};
  }
  if (fold_.form == Form::kMoments) return MergeMoments(a, b);
  if (IsFloatProduct()) return Normalised(a[0] * b[0], a[1] + b[1]);
  if (expr::Info(fold_.kind).gives_position) return MergePositions(a, b);
  return {Apply(expr::Info(fold_.kind).combine, a[0], b[0])};
}

ir::Values Folding::Results(const State& state) const {
  if (fold_.results.size() == 2) return {state[0], state[1]};
  if (expr::Info(fold_.kind).gives_position) return {state[1].As(DType::kInt64)};
  if (!IsFloatProduct()) return {state[0].As(element_)};
  const Value exponent = Bounded(state[1], 2 * (GreatestExponent(dtype_) - 1));
  const Value half = builder_->Pure(Intrinsic::kScale, dtype_, {state[0], exponent / 2});
  return {builder_->Pure(Intrinsic::kScale, dtype_, {half, exponent - exponent / 2})};
}

States::States(ir::Builder& builder, Folding folding, int count, std::optional<ir::Loop::Kind> loop)
    : builder_(&builder), folding_(std::move(folding)), count_(count) {
  const State identity = folding_.Identity();
  for (const Value scalar : identity) scalars_.push_back(builder.Private(scalar.dtype(), count));
  if (loop) builder.For(*loop, builder.Int(count), [&](Value at) { Write(at, identity); });
}

State States::Read(Value at) const {
  State state;
  for (const ir::Array& scalar : scalars_) state.push_back(builder_->Read(scalar[at]));
  return state;
}

void States::Write(Value at, const State& state) const {
  for (size_t i = 0; i < state.size(); ++i) builder_->Write(scalars_[i][at], state[i]);
}

SavedStates::SavedStates(std::span<const DType> dtypes, SymInt count, PlanBuilder& plan) {
  for (const DType dtype : dtypes)
    scalars_.emplace_back(dtype, plan.Workspace(count * SizeOf(dtype)));
}

State SavedStates::Read(ir::Builder& builder, Value at) const {
  State state;
  for (const auto& [dtype, address] : scalars_) {
    state.push_back(builder.Read(builder.Global(dtype, address)[at]));
  }
  return state;
}

void SavedStates::Write(ir::Builder& builder, Value at, const State& state) const {
  for (size_t i = 0; i < state.size(); ++i) {
    builder.Write(builder.Global(scalars_[i].first, scalars_[i].second)[at], state[i]);
  }
}

std::vector<DType> StateTypes(const Problem& problem, const Folded& fold, bool wide) {
  ir::Builder builder(problem.captures, DType::kInt32);
  std::vector<DType> dtypes;
  for (const Value scalar : Folding(builder, problem.body, fold, wide).Identity()) {
    dtypes.push_back(scalar.dtype());
  }
  return dtypes;
}

}  // namespace kcd::fused
