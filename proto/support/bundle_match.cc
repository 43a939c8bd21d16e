#include "proto/support/bundle_match.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <span>

#include "base/text.h"
#include "proto/support/dtype.h"
#include "proto/support/kind.h"
#include "proto/support/request_digest.h"
#include "proto/support/values.h"

namespace kcd {
namespace {

using Request = v1::CompileKernelRequest;
// Nothing where the request's examples do not decide it.
using Known = std::optional<int64_t>;

constexpr uint32_t kUsualAlignment = 16;

template <class Items>
const typename Items::value_type* Named(const Items& items, std::string_view name) {
  const auto found = std::ranges::find(items, name, &Items::value_type::name);
  return found == items.end() ? nullptr : &*found;
}

// A request's tensor, with its defaults filled in.
struct Example {
  explicit Example(const v1::Tensor& tensor)
      : sizes(tensor.shape().begin(), tensor.shape().end()),
        strides(tensor.strides().begin(), tensor.strides().end()),
        alignment(tensor.alignment() == 0 ? kUsualAlignment : tensor.alignment()) {
    if (!strides.empty()) return;
    strides.assign(sizes.size(), 1);
    for (size_t dim = sizes.size(); dim-- > 1;) {
      strides[dim - 1] = Span(dim).value_or(-1);
    }
  }

  Known Span(size_t dim) const {
    return ApplyOp(v1::Value::OP_MULTIPLY, strides[dim], std::max<int64_t>(sizes[dim], 1), 0);
  }
  bool IsValid() const {
    const auto negative = [](int64_t n) { return n < 0; };
    return sizes.size() == strides.size() && std::has_single_bit(alignment) &&
           std::ranges::none_of(sizes, negative) && std::ranges::none_of(strides, negative);
  }
  bool IsEmpty() const { return std::ranges::count(sizes, 0) > 0; }

  // What planners branch on, roughly. The example is valid.
  std::vector<int> Pattern() const {
    std::vector<int> pattern = {static_cast<int>(std::min(alignment, kUsualAlignment))};
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const int64_t stride = strides[dim];
      const bool dense = dim + 1 < sizes.size() && Span(dim + 1) == stride;
      const int powers = std::countr_zero(static_cast<uint64_t>(stride) | 8);
      pattern.push_back(sizes[dim] <= 1 ? -1
                        : stride <= 1   ? -2 - (stride == 1)
                                        : 2 * powers + dense);
    }
    return pattern;
  }

  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  uint32_t alignment;
};

absl::Status CheckGuards(const PlanValues& values) {
  const v1::Guard* guard = values.FailedGuard();
  if (!guard) return absl::OkStatus();
  const std::string message = values.Explain(*guard);
  if (guard->kind() == v1::Guard::KIND_INVALID) return absl::InvalidArgumentError(message);
  // A planner's longer conditions mean nothing to a user.
  constexpr size_t kLongestShown = 80;
  if (message.size() > kLongestShown) {
    return FailedPrecondition("it was planned for other sizes or strides");
  }
  return FailedPrecondition("it needs that {}", message);
}

absl::Status CheckAllocation(const v1::TensorOperand& output, const Example& example,
                             const PlanValues& values) {
  const auto rank = static_cast<int>(example.sizes.size());
  if (output.sizes_size() != rank || output.strides_size() != rank) {
    return DataLoss("its plan is malformed");
  }
  for (int a = 0; a < rank; ++a) {
    if (values.Find(output.sizes(a)).value_or(example.sizes[a]) != example.sizes[a]) {
      return InvalidArgument("it gives {} another shape", Quoted(output.name()));
    }
    for (int b = 0; b < a && !example.IsEmpty(); ++b) {
      const Known first = values.Find(output.strides(a));
      const Known second = values.Find(output.strides(b));
      if (example.sizes[a] > 1 && example.sizes[b] > 1 && first && second &&
          (*first < *second) != (example.strides[a] < example.strides[b])) {
        return FailedPrecondition("it lays {} out in another order", Quoted(output.name()));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status CheckTensor(const v1::TensorOperand& operand, const v1::Tensor& tensor,
                         const Example& example) {
  const absl::StatusOr<DType> dtype = ParseDType(tensor.dtype());
  if (!dtype.ok() || Name(*dtype) != operand.dtype() || example.sizes.size() != operand.rank()) {
    return FailedPrecondition("it takes {} as {} with rank {}", Quoted(operand.name()),
                              Printable(operand.dtype()), operand.rank());
  }
  if (!example.IsValid()) {
    return InvalidArgument("{} has no valid shape, strides and alignment", Quoted(tensor.name()));
  }
  if (example.alignment < operand.alignment() && !example.IsEmpty()) {
    return FailedPrecondition("it needs that {} starts at a multiple of {} bytes",
                              Quoted(operand.name()), operand.alignment());
  }
  return absl::OkStatus();
}

double Distance(std::span<const int64_t> a, std::span<const int64_t> b) {
  double distance = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    distance +=
        std::abs(std::log1p(static_cast<double>(a[i])) - std::log1p(static_cast<double>(b[i])));
  }
  return distance;
}

}  // namespace

std::vector<Digest> DigestsToSearch(const Request& request) {
  std::vector<Digest> digests = {RequestDigest(request)};
  const std::vector<std::string> outputs = OutputNames(request);
  std::optional<Request> shorter;
  for (int i = request.tensors_size() - 1; i >= 0; --i) {
    if (std::ranges::count(outputs, request.tensors(i).name()) == 0) break;
    // Beyond the limit on operands, a request is for the daemon to refuse.
    if (digests.size() > 128) break;
    if (!shorter) shorter = request;
    shorter->mutable_tensors()->RemoveLast();
    digests.push_back(RequestDigest(*shorter));
  }
  return digests;
}

absl::Status CheckServes(const v1::Artifact& artifact, const Request& request) {
  if (const std::string& own = artifact.provenance().request().configuration();
      own != request.configuration()) {
    return FailedPrecondition("its configuration is {}", own.empty() ? "the default" : Quoted(own));
  }
  const v1::LaunchPlan& plan = artifact.plan();
  std::vector<std::optional<Example>> examples(plan.tensors_size());
  for (const v1::Tensor& tensor : request.tensors()) {
    const auto operand = std::ranges::find(plan.tensors(), tensor.name(), &v1::TensorOperand::name);
    if (operand == plan.tensors().end()) {
      return InvalidArgument("it has no tensor {}", Quoted(tensor.name()));
    }
    std::optional<Example>& example = examples[operand - plan.tensors().begin()];
    if (example) return InvalidArgument("{} is listed twice", Quoted(tensor.name()));
    KCD_RETURN_IF_ERROR(CheckTensor(*operand, tensor, example.emplace(tensor)));
  }
  const PlanValues values(plan, [&](const v1::Value& value) -> Known {
    const bool size = value.op() == v1::Value::OP_SIZE;
    if (!size && value.op() != v1::Value::OP_STRIDE) return std::nullopt;
    if (value.operand() >= examples.size()) return std::nullopt;
    const std::optional<Example>& example = examples[value.operand()];
    if (!example || value.dim() >= example->sizes.size()) return std::nullopt;
    return (size ? example->sizes : example->strides)[value.dim()];
  });
  // CUDA source has one variant, and a daemon does not hold its examples to its guards either.
  if (!request.has_source()) KCD_RETURN_IF_ERROR(CheckGuards(values));
  for (int i = 0; i < plan.tensors_size(); ++i) {
    const std::optional<Example>& example = examples[i];
    if (!example || plan.tensors(i).access() != v1::TensorOperand::ACCESS_WRITE) continue;
    KCD_RETURN_IF_ERROR(CheckAllocation(plan.tensors(i), *example, values));
  }
  return absl::OkStatus();
}

Likeness LikenessOf(const v1::Artifact& artifact, const Request& request) {
  const auto& own = artifact.provenance().request().tensors();
  Likeness likeness;
  for (const v1::Tensor& tensor : own) likeness.layouts -= !Named(request.tensors(), tensor.name());
  for (const v1::Tensor& tensor : request.tensors()) {
    const v1::Tensor* other = Named(own, tensor.name());
    const Example a(tensor);
    const Example b(other ? *other : tensor);
    if (!other || !a.IsValid() || !b.IsValid() || a.sizes.size() != b.sizes.size()) {
      --likeness.layouts;
      continue;
    }
    likeness.layouts -= a.Pattern() != b.Pattern();
    likeness.sizes -= Distance(a.sizes, b.sizes) + Distance(a.strides, b.strides);
  }
  return likeness;
}

void Readdress(const Request& request, v1::Artifact& artifact) {
  Request& own = *artifact.mutable_provenance()->mutable_request();
  own = request;
  own.clear_call();
  own.set_target(artifact.target());

  const std::map<std::string, double> implied = ImpliedScalars(request);
  for (v1::ScalarOperand& operand : *artifact.mutable_plan()->mutable_scalars()) {
    if (const v1::Scalar* scalar = Named(request.scalars(), operand.name())) {
      operand.clear_default_value();
      if (scalar->has_value()) operand.set_default_value(scalar->value());
    } else if (const auto found = implied.find(operand.name()); found != implied.end()) {
      operand.set_default_value(found->second);
    }
  }
}

}  // namespace kcd
