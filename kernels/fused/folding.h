// How each kind of fold works, as formulas of the kernel IR, for every target.
//
// A fold has a state of a few scalars. It starts as the identity, takes elements and other states,
// and ends in the results. The order changes nothing but a float's rounding, and the sign of a
// zero. Merging with the identity changes nothing at all.

#pragma once

#include <vector>

#include "kernels/fused/problem.h"
#include "kernels/ir/builder.h"

namespace kcd::fused {

// Its scalars have 4 or 8 bytes.
using State = ir::Values;

State Either(ir::Value condition, const State& if_true, const State& if_false);
ir::Value FiniteOrZero(ir::Value x);

class Folding {
 public:
  // With `wide`, a sum of float32 is kept in float64.
  Folding(ir::Builder& builder, const Body& body, const Folded& fold, bool wide = false);

  const Folded& fold() const { return fold_; }
  // Whether Merge gives the same bits with its arguments in either order.
  bool Commutes() const { return fold_.form != Folded::Form::kMoments; }

  State Identity() const;
  // The state of one element. `position` is used only by a fold that gives one.
  State Of(ir::Value element, ir::Value position) const;
  // A state of exponentials must have merged {m, 0} before, for some m that is at least `element`.
  State Add(const State& state, ir::Value element, ir::Value position) const;
  State Merge(const State& a, const State& b) const;
  // One for each of Folded::results.
  ir::Values Results(const State& state) const;

 private:
  bool IsFloatProduct() const { return fold_.kind == expr::Fold::kProd && IsFloat(dtype_); }
  ir::Value IdentityOfKind() const;
  State Normalised(ir::Value product, ir::Value exponent) const;
  State MergePositions(const State& a, const State& b) const;
  State MergeMoments(const State& a, const State& b) const;

  ir::Builder* builder_;
  Folded fold_;
  DType element_;
  // Of the state's first scalar.
  DType dtype_;
  DType position_;
};

// A thread's states of one fold, in private buffers.
class States {
 public:
  // They start as the identity, unless `loop` is unset.
  States(ir::Builder& builder, Folding folding, int count,
         std::optional<ir::Loop::Kind> loop = ir::Loop::Kind::kUnrolled);

  const Folding& folding() const { return folding_; }
  int count() const { return count_; }
  State Read(ir::Value at) const;
  void Write(ir::Value at, const State& state) const;
  void Merge(ir::Value at, const State& other) const { Write(at, folding_.Merge(Read(at), other)); }

 private:
  ir::Builder* builder_;
  Folding folding_;
  int count_;
  std::vector<ir::Array> scalars_;
};

// The states that the parts of split rows leave in the workspace, for a later launch.
class SavedStates {
 public:
  // Reserves room for `count` states.
  SavedStates(std::span<const DType> dtypes, SymInt count, PlanBuilder& plan);

  State Read(ir::Builder& builder, ir::Value at) const;
  void Write(ir::Builder& builder, ir::Value at, const State& state) const;

 private:
  std::vector<std::pair<DType, v1::Address>> scalars_;
};

// Those of a fold's state.
std::vector<DType> StateTypes(const Problem& problem, const Folded& fold, bool wide = false);

}  // namespace kcd::fused
