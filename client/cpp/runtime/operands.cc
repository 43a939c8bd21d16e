#include "client/cpp/runtime/operands.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "absl/strings/str_join.h"
#include "base/text.h"

namespace kcd::client {
namespace {

template <class Items>
int IndexOf(const Items& items, std::string_view name) {
  for (int i = 0; i < items.size(); ++i) {
    if (items[i].name() == name) return i;
  }
  return -1;
}

absl::Status UnknownOperand(const v1::LaunchPlan& plan, std::string_view name) {
  if (IndexOf(plan.tensors(), name) >= 0) {
    return InvalidArgument("{} is a tensor, but a number was passed; pass a tensor", Quoted(name));
  }
  if (IndexOf(plan.scalars(), name) >= 0) {
    return InvalidArgument("{} is a scalar, but a tensor was passed; pass a number", Quoted(name));
  }
  std::vector<std::string> names;
  for (const auto& tensor : plan.tensors()) names.push_back(tensor.name());
  for (const auto& scalar : plan.scalars()) names.push_back(scalar.name());
  std::string cure = DidYouMean(name, names);
  if (cure.empty()) cure = "; it takes " + absl::StrJoin(names, ", ");
  return InvalidArgument("the kernel has no operand {}{}", Quoted(name), cure);
}

absl::StatusOr<Layout> MatchTensor(const v1::TensorOperand& operand, const TensorArgument& tensor) {
  const std::string& name = operand.name();
  const absl::StatusOr<DType> dtype = ParseDType(tensor.dtype);
  if (!dtype.ok() || Name(*dtype) != operand.dtype()) {
    return InvalidArgument(
        "tensor `{}` is {}, but the kernel was compiled for {}; convert it, or compile for its "
        "dtype",
        name, dtype.ok() ? std::string(Name(*dtype)) : Quoted(tensor.dtype), operand.dtype());
  }
  if (tensor.sizes.size() != operand.rank()) {
    return InvalidArgument(
        "tensor `{}` has shape {}, but the kernel was compiled for rank {}; reshape it, or compile "
        "for its rank",
        name, FormatSizes(tensor.sizes), operand.rank());
  }
  Layout layout{SizeOf(*dtype),
                {tensor.sizes.begin(), tensor.sizes.end()},
                {tensor.strides.begin(), tensor.strides.end()}};
  if (layout.strides.empty()) layout.strides = ContiguousStrides(layout.sizes);
  KCD_RETURN_IF_ERROR(CheckLayout(name, layout));
  return layout;
}

}  // namespace

absl::Status CheckLayout(std::string_view name, const Layout& layout) {
  if (layout.strides.size() != layout.sizes.size()) {
    return InvalidArgument("tensor `{}` has {} sizes but {} strides; give one stride for each",
                           name, layout.sizes.size(), layout.strides.size());
  }
  const auto negative = [](int64_t n) { return n < 0; };
  if (std::ranges::any_of(layout.sizes, negative) ||
      std::ranges::any_of(layout.strides, negative)) {
    return InvalidArgument(
        "tensor `{}` has shape {} and strides {}, and neither may be negative; pass a copy", name,
        FormatSizes(layout.sizes), FormatSizes(layout.strides));
  }
  if (!ExtentBytes(layout)) {
    return InvalidArgument("tensor `{}` has shape {} and strides {}, which no memory can hold",
                           name, FormatSizes(layout.sizes), FormatSizes(layout.strides));
  }
  return absl::OkStatus();
}

absl::StatusOr<Word> ScalarWord(const v1::ScalarOperand& scalar, Number value) {
  const double real = std::visit([](auto number) { return static_cast<double>(number); }, value);
  const std::string& dtype = scalar.dtype();
  if (dtype.starts_with("float")) return std::bit_cast<Word>(real);

  if (std::holds_alternative<double>(value)) {
    if (std::trunc(real) != real || std::abs(real) > 0x1p53) {
      return InvalidArgument(
          "scalar `{}` is {}, but got {}; pass an integer, or declare it as a float", scalar.name(),
          dtype, real);
    }
    value = static_cast<int64_t>(real);
  }
  const int64_t integer = std::get<int64_t>(value);
  if ((dtype == "bool" && integer != 0 && integer != 1) ||
      (dtype == "int32" && !std::in_range<int32_t>(integer))) {
    return InvalidArgument("scalar `{}` is {}, which cannot hold {}; declare it as int64",
                           scalar.name(), dtype, integer);
  }
  return static_cast<Word>(integer);
}

absl::StatusOr<Operands> MatchOperands(const v1::LaunchPlan& plan,
                                       std::span<const TensorArgument> tensors,
                                       std::span<const ScalarArgument> scalars) {
  const auto twice = [](std::string_view name) {
    return InvalidArgument("{} is passed twice; keep one", Quoted(name));
  };
  if (plan.steps().empty() && plan.tensors().empty() && plan.scalars().empty()) {
    return InvalidArgument(
        "this source was compiled with no way to call it; give its request a `source.launch`");
  }
  Operands operands;
  operands.layouts.resize(plan.tensors_size());
  operands.words.reserve(plan.tensors_size() + plan.scalars_size());
  operands.words.resize(plan.tensors_size());
  for (const TensorArgument& tensor : tensors) {
    const int i = IndexOf(plan.tensors(), tensor.name);
    if (i < 0) return UnknownOperand(plan, tensor.name);
    if (operands.layouts[i]) return twice(tensor.name);
    KCD_ASSIGN_OR_RETURN(operands.layouts[i], MatchTensor(plan.tensors(i), tensor));
    operands.words[i] = tensor.address;
  }

  std::vector<std::optional<Number>> numbers(plan.scalars_size());
  for (const ScalarArgument& scalar : scalars) {
    const int i = IndexOf(plan.scalars(), scalar.name);
    if (i < 0) return UnknownOperand(plan, scalar.name);
    if (numbers[i]) return twice(scalar.name);
    numbers[i] = scalar.value;
  }

  for (int i = 0; i < plan.tensors_size(); ++i) {
    if (!operands.layouts[i] && !IsAllocatable(plan.tensors(i))) {
      return InvalidArgument("tensor `{}` is missing; pass it by name", plan.tensors(i).name());
    }
  }
  for (int i = 0; i < plan.scalars_size(); ++i) {
    const v1::ScalarOperand& scalar = plan.scalars(i);
    if (!numbers[i] && !scalar.has_default_value()) {
      return InvalidArgument(
          "scalar `{}` is missing; pass it by name, or give it a `value` in the request",
          scalar.name());
    }
    KCD_ASSIGN_OR_RETURN(const Word word,
                         ScalarWord(scalar, numbers[i].value_or(scalar.default_value())));
    operands.words.push_back(word);
  }
  return operands;
}

std::string FormatSizes(std::span<const int64_t> sizes) {
  return fmt::format("[{}]", absl::StrJoin(sizes, ", "));
}

}  // namespace kcd::client
