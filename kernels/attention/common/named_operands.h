// The operands that fields of an attention request name, such as `sinks`. The mods may read them
// too, and several fields may name the same one.

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/plan/plan_builder.h"

namespace kcd::attention {

// Declares each in the plan, once.
class NamedOperands {
 public:
  NamedOperands(const Operands& operands, PlanBuilder& plan) : operands_(operands), plan_(plan) {}

  // What a field needs of its tensor. `shape` is for messages, as in "[batch]".
  struct Form {
    DType dtype;
    size_t rank;
    std::string_view shape;
  };

  // These give nothing for an empty `name`. `field` is its path under `attention`.
  absl::StatusOr<std::optional<PlanTensor>> Tensor(std::string_view field, const std::string& name,
                                                   Form form);
  absl::StatusOr<std::optional<SymInt>> Integer(std::string_view field, const std::string& name);

  const std::vector<PlanTensor>& tensors() const { return tensors_; }
  const std::vector<PlanScalar>& scalars() const { return scalars_; }
  bool Has(std::string_view name) const;

 private:
  const Operands& operands_;
  PlanBuilder& plan_;
  std::vector<PlanTensor> tensors_;
  std::vector<PlanScalar> scalars_;
};

}  // namespace kcd::attention
