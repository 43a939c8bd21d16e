#include "kernels/fused/outputs.h"

#include <algorithm>
#include <set>
#include <vector>

#include "base/text.h"

namespace kcd::fused {

absl::Status CheckOutputNames(std::span<const std::string> names, const Operands& operands) {
  if (names.empty())
    return InvalidArgument(R"(there is none; list the names to write, as in ["out"])");
  size_t count = operands.tensors.size() + operands.scalars.size();
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (!seen.insert(name).second)
      return InvalidArgument("{} is listed twice; remove one", Quoted(name));
    if (std::ranges::count(operands.scalars, name, &ScalarSpec::name) != 0) {
      return InvalidArgument("`{}` is also a scalar; rename one", name);
    }
    if (operands.FindTensor(name) == nullptr && ++count > operands.limit) {
      return InvalidArgument(
          "with these the kernel passes the limit of {} tensors and scalars; split it",
          operands.limit);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<expr::TypedNode> FindOutput(const std::string& name,
                                           const expr::Compiler::Assignments& assigned) {
  if (const auto found = assigned.find(name); found != assigned.end()) return found->second;
  std::vector<std::string> candidates;
  for (const auto& [candidate, value] : assigned) candidates.push_back(candidate);
  const std::string guess = DidYouMean(name, candidates);
  return InvalidArgument("the code never assigns {}{}", Quoted(name),
                         guess.empty() ? "; assign it, as in `out = x + 1`" : guess);
}

DType NaturalType(const expr::TypedNode& value) {
  const bool python_float = value.kind == expr::OperandKind::kPythonNumber && IsFloat(value.dtype);
  return python_float ? DType::kFloat32 : value.dtype;
}

absl::Status CheckOutput(const expr::TypedNode& value, const PlanTensor& tensor) {
  if (expr::DomainOf(value.dtype) > expr::DomainOf(tensor.dtype)) {
    return InvalidArgument(
        "`{0}` is {1}, but its tensor is {2}; write cast(..., {2}) to allow the loss", tensor.name,
        Name(NaturalType(value)), Name(tensor.dtype));
  }
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.strides[dim].example() != 0 || tensor.sizes[dim].example() <= 1) continue;
    return InvalidArgument(
        "`{}` overlaps itself, with stride 0 in dimension {}; give each element its own place",
        tensor.name, dim);
  }
  return absl::OkStatus();
}

}  // namespace kcd::fused
