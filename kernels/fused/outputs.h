// The checks that every kind of fused request makes of its outputs.

#pragma once

#include <span>
#include <string>

#include "base/status.h"
#include "kernels/expr/compiler.h"
#include "kernels/plan/plan_builder.h"

namespace kcd::fused {

// Fails if there is no name, or one is repeated or a scalar's, or they are too many.
absl::Status CheckOutputNames(std::span<const std::string> names, const Operands& operands);

// Fails if the code never assigns the name.
absl::StatusOr<expr::TypedNode> FindOutput(const std::string& name,
                                           const expr::Compiler::Assignments& assigned);

// The dtype of an output that the request does not describe.
DType NaturalType(const expr::TypedNode& value);

// Fails if the tensor's dtype is of a lower kind than the value's, or the tensor overlaps itself.
absl::Status CheckOutput(const expr::TypedNode& value, const PlanTensor& tensor);

}  // namespace kcd::fused
