#include "kernels/attention/common/named_operands.h"

#include <algorithm>
#include <limits>

#include "absl/strings/ascii.h"
#include "base/text.h"

namespace kcd::attention {

absl::StatusOr<std::optional<PlanTensor>> NamedOperands::Tensor(std::string_view field,
                                                                const std::string& name,
                                                                Form form) {
  if (name.empty()) return std::nullopt;
  const TensorSpec* spec = operands_.FindTensor(name);
  if (spec == nullptr) {
    return InvalidArgument("attention.{} names {}, which is not among `tensors`; add it, as {} {}",
                           field, Quoted(name), Name(form.dtype), form.shape);
  }
  if (spec->dtype != form.dtype || spec->shape.size() != form.rank) {
    return InvalidArgument("tensor `{}` is {} {}; as attention.{} it must be {} {}", name,
                           Name(spec->dtype), ShapeText(spec->shape), field, Name(form.dtype),
                           form.shape);
  }
  if (name == "query" || name == "key" || name == "value") {
    return InvalidArgument("attention.{} names `{}`; give it a tensor of its own", field, name);
  }
  const auto known = std::ranges::find(tensors_, name, &PlanTensor::name);
  return known != tensors_.end() ? *known : tensors_.emplace_back(plan_.Input(*spec));
}

absl::StatusOr<std::optional<SymInt>> NamedOperands::Integer(std::string_view field,
                                                             const std::string& name) {
  if (name.empty()) return std::nullopt;
  const auto listed = std::ranges::find(operands_.scalars, name, &ScalarSpec::name);
  const ScalarSpec spec =
      listed != operands_.scalars.end()
          ? *listed
          : ScalarSpec{name, DType::kInt64, std::numeric_limits<int32_t>::max()};
  const auto is_word = [](unsigned char c) { return absl::ascii_isalnum(c) || c == '_'; };
  if (operands_.FindTensor(name) != nullptr || absl::ascii_isdigit(name[0]) ||
      !std::ranges::all_of(name, is_word) ||
      (spec.dtype != DType::kInt32 && spec.dtype != DType::kInt64)) {
    return InvalidArgument("attention.{} is {}; give the name of an int32 or int64 scalar", field,
                           Quoted(name));
  }
  const auto known = std::ranges::find(scalars_, name, &PlanScalar::name);
  const PlanScalar scalar =
      known != scalars_.end() ? *known : scalars_.emplace_back(plan_.Scalar(spec));
  // Nothing branches on the example, which only has to pass every limit.
  return plan_.ValueOf(scalar, 1);
}

bool NamedOperands::Has(std::string_view name) const {
  return std::ranges::count(tensors_, name, &PlanTensor::name) > 0 ||
         std::ranges::count(scalars_, name, &PlanScalar::name) > 0;
}

}  // namespace kcd::attention
