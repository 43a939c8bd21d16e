// The integer formulas of a SourceLaunch, as values of a plan.

#pragma once

#include <set>
#include <string>
#include <vector>

#include "kernels/expr/syntax.h"
#include "kernels/plan/plan_builder.h"

namespace kcd::source {

struct Formula {
  SymInt value;
  // int32, or what an outermost cast says.
  DType dtype = DType::kInt32;
};

// Declares a request's operands in a plan, and reads formulas over them.
class Formulas {
 public:
  Formulas(const Operands& operands, PlanBuilder& plan);

  const std::vector<PlanTensor>& tensors() const { return tensors_; }
  // Null if there is none.
  const PlanTensor* FindTensor(std::string_view name) const;
  const PlanScalar* FindScalar(std::string_view name) const;
  // "; did you mean ...", or what to do about a name that is neither.
  std::string CureFor(std::string_view name) const;

  absl::StatusOr<Formula> Read(const std::string& field, const std::string& text);
  // Whether a formula so far has read one of its strides.
  bool HasReadStride(const PlanTensor& tensor) const { return strided_.contains(tensor.index); }

  // A condition on each launch. Unlike PlanBuilder::Require it lets the example fail, since a
  // scalar without a default has no real example.
  void Demand(SymBool condition, const std::string& message);
  const std::vector<v1::Guard>& guards() const { return guards_; }

 private:
  // Each takes the values of the terms before `term`.
  using Earlier = std::vector<SymInt>;
  absl::StatusOr<SymInt> Named(const expr::Program& program, const expr::Term& term);
  absl::StatusOr<SymInt> Measure(const expr::Program& program, const expr::Term& term,
                                 const Earlier& earlier);
  absl::StatusOr<SymInt> Compute(const expr::Program& program, const expr::Term& term,
                                 const Earlier& earlier);

  PlanBuilder& plan_;
  std::vector<PlanTensor> tensors_;
  std::vector<PlanScalar> scalars_;
  std::set<uint32_t> strided_;
  std::vector<v1::Guard> guards_;
  size_t terms_read_ = 0;
};

}  // namespace kcd::source
