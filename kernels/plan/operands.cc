#include "kernels/plan/operands.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <set>

#include "absl/strings/ascii.h"
#include "base/text.h"

namespace kcd {
namespace {

constexpr size_t kMaxNameBytes = 128;

absl::Status CheckName(const std::string& name, std::set<std::string>& taken) {
  if (name.empty()) return InvalidArgument("`name` is missing");
  const auto is_word = [](unsigned char c) { return absl::ascii_isalnum(c) || c == '_'; };
  if (name.size() > kMaxNameBytes || absl::ascii_isdigit(name[0]) ||
      !std::ranges::all_of(name, is_word)) {
    return InvalidArgument(
        "{} cannot be a name; use at most {} ASCII letters, digits and underscores, and do not "
        "start with a digit",
        Quoted(name), kMaxNameBytes);
  }
  if (!taken.insert(name).second) {
    return InvalidArgument("the name `{}` is used twice; rename one", name);
  }
  return absl::OkStatus();
}

absl::Status ReadLayout(const v1::Tensor& tensor, TensorSpec& spec) {
  const int rank = tensor.shape_size();
  if (rank > kMaxRank) {
    return InvalidArgument("`shape` has {} dimensions, past the limit of {}; merge some", rank,
                           kMaxRank);
  }
  if (!tensor.strides().empty() && tensor.strides_size() != rank) {
    return InvalidArgument("there are {} strides for {} sizes; give one for each size, or none",
                           tensor.strides_size(), rank);
  }
  spec.shape.assign(tensor.shape().begin(), tensor.shape().end());
  spec.strides.resize(rank);
  __int128 count = 1;
  __int128 extent = 0;
  for (int dim = rank - 1; dim >= 0; --dim) {
    const int64_t size = spec.shape[dim];
    const int64_t stride =
        tensor.strides().empty() ? static_cast<int64_t>(count) : tensor.strides(dim);
    if (size < 0) {
      return InvalidArgument(
          "shape[{}] is {}; give any example size from 0 up, and the kernel will serve others too",
          dim, size);
    }
    if (stride < 0) return InvalidArgument("strides[{}] is {}; none may be negative", dim, stride);
    spec.strides[dim] = stride;
    count *= std::max<int64_t>(size, 1);
    extent += static_cast<__int128>(std::max<int64_t>(size - 1, 0)) * stride;
    if (count > kMaxElements || extent > kMaxElements) {
      return InvalidArgument("it spans more than the limit of 2^52 elements; check its shape");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorSpec> ReadTensor(const v1::Tensor& tensor) {
  TensorSpec spec{.name = tensor.name()};
  KCD_ASSIGN_OR_RETURN(spec.dtype, ParseDType(tensor.dtype()));
  KCD_RETURN_IF_ERROR(ReadLayout(tensor, spec));
  spec.alignment = tensor.alignment() == 0 ? 16 : tensor.alignment();
  if (!std::has_single_bit(spec.alignment) || std::cmp_less(spec.alignment, SizeOf(spec.dtype))) {
    return InvalidArgument("`alignment` is {}; for {} it must be a power of two from {} up",
                           spec.alignment, Name(spec.dtype), SizeOf(spec.dtype));
  }
  return spec;
}

bool Holds(DType dtype, double value) {
  const bool whole = value == std::trunc(value);
  switch (dtype) {
    case DType::kBool:
      return value == 0 || value == 1;
    case DType::kInt32:
      return whole && value >= std::numeric_limits<int32_t>::min() &&
             value <= std::numeric_limits<int32_t>::max();
    case DType::kInt64:
      return whole && std::abs(value) <= 0x1p53;
    case DType::kFloat32:
      return !std::isfinite(value) || std::isfinite(static_cast<float>(value));
    default:
      return true;
  }
}

absl::StatusOr<ScalarSpec> ReadScalar(const v1::Scalar& scalar) {
  ScalarSpec spec{.name = scalar.name()};
  KCD_ASSIGN_OR_RETURN(spec.dtype, ParseDType(scalar.dtype()));
  if (spec.dtype != DType::kBool && SizeOf(spec.dtype) < 4) {
    return InvalidArgument("a scalar cannot be {}; use bool, int32, int64, float32 or float64",
                           Name(spec.dtype));
  }
  if (scalar.has_value()) {
    if (!Holds(spec.dtype, scalar.value())) {
      return InvalidArgument("`value` {} cannot be the default of a scalar that is {}; change one",
                             scalar.value(), Name(spec.dtype));
    }
    spec.value = scalar.value();
  }
  return spec;
}

template <class Messages, class Spec, class Read>
absl::Status ReadAll(std::string_view field, const Messages& messages, Read read,
                     std::set<std::string>& names, std::vector<Spec>& specs) {
  for (const auto& message : messages) {
    const std::string place = fmt::format("{}[{}]", field, specs.size());
    KCD_RETURN_IF_ERROR(At(place, CheckName(message.name(), names)));
    absl::StatusOr<Spec> spec = read(message);
    KCD_RETURN_IF_ERROR(At(fmt::format("{} (`{}`)", place, message.name()), spec.status()));
    specs.push_back(*std::move(spec));
  }
  return absl::OkStatus();
}

}  // namespace

const TensorSpec* Operands::FindTensor(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &TensorSpec::name);
  return found == tensors.end() ? nullptr : &*found;
}

absl::StatusOr<Operands> ReadOperands(const v1::CompileKernelRequest& request) {
  const int count = request.tensors_size() + request.scalars_size();
  const int limit = request.has_program() ? kMaxOperands : kMaxOperandsOfKernel;
  if (count > limit) {
    return InvalidArgument(
        "the request has {} tensors and scalars, past the limit of {}; split the kernel", count,
        limit);
  }
  Operands operands{.limit = static_cast<size_t>(limit)};
  std::set<std::string> names;
  KCD_RETURN_IF_ERROR(ReadAll("tensors", request.tensors(), ReadTensor, names, operands.tensors));
  KCD_RETURN_IF_ERROR(ReadAll("scalars", request.scalars(), ReadScalar, names, operands.scalars));
  return operands;
}

std::string ShapeText(std::span<const int64_t> shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

}  // namespace kcd
