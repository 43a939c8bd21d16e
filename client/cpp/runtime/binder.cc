#include "client/cpp/runtime/binder.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "base/text.h"
#include "proto/support/values.h"

namespace kcd::client {
namespace {

using Indices = google::protobuf::RepeatedField<uint32_t>;

static_assert(std::endian::native == std::endian::little);

// What a request's tensors have unless they say otherwise.
constexpr uint64_t kUsualAlignment = 16;

template <class T>
void Store(char* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

std::vector<int64_t> Gather(const PlanValues& values, const Indices& indices) {
  std::vector<int64_t> gathered;
  gathered.reserve(indices.size());
  for (const uint32_t index : indices) gathered.push_back(values[index]);
  return gathered;
}

absl::Status TooLarge(std::string_view what) {
  return InvalidArgument("the operands are too large for this kernel ({}); split them up", what);
}

absl::StatusOr<PlanValues> Evaluate(const v1::LaunchPlan& plan, const Operands& operands,
                                    int sm_count) {
  PlanValues values(plan, [&](const v1::Value& value) -> std::optional<int64_t> {
    if (value.op() == v1::Value::OP_SM_COUNT) return sm_count;
    if (value.op() == v1::Value::OP_SCALAR) {
      return static_cast<int64_t>(operands.words[plan.tensors_size() + value.operand()]);
    }
    const std::optional<Layout>& layout = operands.layouts[value.operand()];
    if (!layout) return std::nullopt;
    return (value.op() == v1::Value::OP_SIZE ? layout->sizes : layout->strides)[value.dim()];
  });
  if (!values.AllKnown()) return TooLarge("a size passes 64 bits");
  return values;
}

absl::StatusOr<BoundPlan::Tensor> BindTensor(const v1::TensorOperand& operand,
                                             const std::optional<Layout>& passed,
                                             const PlanValues& values) {
  Layout layout;
  if (passed) {
    layout = *passed;
    if (const auto sizes = Gather(values, operand.sizes());
        IsAllocatable(operand) && layout.sizes != sizes) {
      return InvalidArgument(
          "output `{}` has shape {}, but these inputs give {}; pass that shape, or leave it out",
          operand.name(), FormatSizes(layout.sizes), FormatSizes(sizes));
    }
  } else {
    layout = {SizeOf(*ParseDType(operand.dtype())), Gather(values, operand.sizes()),
              Gather(values, operand.strides())};
    const auto negative = [](int64_t n) { return n < 0; };
    if (std::ranges::any_of(layout.sizes, negative) ||
        std::ranges::any_of(layout.strides, negative)) {
      return DataLoss("the plan gives `{}` a negative size or stride", operand.name());
    }
  }
  const std::optional<int64_t> extent = ExtentBytes(layout);
  if (!extent) return TooLarge(fmt::format("no memory can hold `{}`", operand.name()));
  if (IsWritten(operand) && MayOverlapItself(layout)) {
    return InvalidArgument(
        "output `{}` overlaps itself (shape {}, strides {}); pass a tensor whose elements are "
        "distinct",
        operand.name(), FormatSizes(layout.sizes), FormatSizes(layout.strides));
  }
  return BoundPlan::Tensor{std::move(layout), static_cast<uint64_t>(*extent), passed.has_value()};
}

// Appends a plan's steps to a BoundPlan that already has its tensors and workspace.
class StepBinder {
 public:
  StepBinder(const PlanValues& values, BoundPlan& bound) : values_(values), bound_(bound) {}

  absl::Status AddFill(const v1::Fill& fill) {
    const int64_t words = values_[fill.words()];
    if (words == 0) return absl::OkStatus();
    const Place place = PlaceOf(fill.address());
    const uint64_t room = place.base == Place::kWorkspace ? bound_.workspace_bytes
                          : place.base == Place::kFaultWord
                              ? sizeof(uint32_t)
                              : bound_.tensors[place.base].extent_bytes;
    // A negative number becomes too large here.
    const auto offset = static_cast<uint64_t>(place.offset);
    if (offset > room || static_cast<uint64_t>(words) > (room - offset) / 4) {
      return DataLoss("the plan fills memory that is not its own");
    }
    bound_.steps.emplace_back(BoundFill{place, static_cast<uint64_t>(words), fill.pattern()});
    return absl::OkStatus();
  }

  absl::Status AddLaunch(int step, const v1::Launch& launch) {
    if (std::ranges::any_of(launch.grid(), [&](uint32_t dim) { return values_[dim] == 0; })) {
      return absl::OkStatus();
    }
    BoundLaunch bound{.step = step};
    KCD_ASSIGN_OR_RETURN(bound.grid, DimsOf("grid", launch.grid(), {0x7fffffff, 65535, 65535}));
    KCD_ASSIGN_OR_RETURN(bound.block, DimsOf("block", launch.block(), {1024, 1024, 64}));
    if (!launch.cluster().empty()) {
      KCD_ASSIGN_OR_RETURN(bound.cluster, DimsOf("cluster", launch.cluster(), bound.grid));
    }
    const int64_t shared_bytes = values_[launch.shared_bytes()];
    if (!std::in_range<uint32_t>(shared_bytes)) return TooLarge("shared memory");
    bound.shared_bytes = shared_bytes;
    // The kernel waits only for the step before it. Were that one skipped, it could run beside the
    // caller's earlier work, which may be writing its inputs.
    bound.start_early = launch.may_start_early() && last_launch_ == step - 1;
    last_launch_ = step;

    for (const v1::Parameter& parameter : launch.parameters()) {
      const size_t start = bound_.parameters.size();
      bound.parameters.push_back(start);
      bound_.parameters.resize(start + (size_t{parameter.bytes()} + 15) / 16 * 16);
      for (const v1::Field& field : parameter.fields()) {
        KCD_RETURN_IF_ERROR(AddField(start + field.offset(), field));
      }
    }
    bound_.steps.emplace_back(std::move(bound));
    return absl::OkStatus();
  }

 private:
  Place PlaceOf(const v1::Address& address) const {
    const int base = address.has_tensor()  ? static_cast<int>(address.tensor())
                     : address.workspace() ? Place::kWorkspace
                                           : Place::kFaultWord;
    return {base, values_[address.offset()]};
  }

  absl::StatusOr<Dims> DimsOf(std::string_view what, const Indices& indices, Dims limits) const {
    Dims dims = {1, 1, 1};
    for (int d = 0; d < indices.size(); ++d) {
      const int64_t size = values_[indices[d]];
      if (size < 1 || size > limits[d]) {
        return TooLarge(fmt::format("the {}'s {} would be {}, and must be from 1 to {}", what,
                                    "xyz"[d], size, limits[d]));
      }
      dims[d] = size;
    }
    return dims;
  }

  absl::Status AddField(size_t at, const v1::Field& field) {
    char* bytes = bound_.parameters.data() + at;
    switch (field.content_case()) {
      case v1::Field::kInt32Value: {
        const int64_t value = values_[field.int32_value()];
        if (!std::in_range<int32_t>(value) && !std::in_range<uint32_t>(value)) {
          return TooLarge(fmt::format("{} does not fit a 32-bit parameter", value));
        }
        Store(bytes, static_cast<uint32_t>(value));
        break;
      }
      case v1::Field::kInt64Value:
        Store(bytes, values_[field.int64_value()]);
        break;
      case v1::Field::kScalar: {
        const v1::ScalarOperand& scalar = bound_.plan->scalars(static_cast<int>(field.scalar()));
        bound_.scalars.push_back(
            {at, bound_.tensors.size() + field.scalar(), *ParseDType(scalar.dtype())});
        break;
      }
      case v1::Field::kAddress:
        bound_.addresses.push_back({at, PlaceOf(field.address())});
        break;
      case v1::Field::kTensorMap: {
        const v1::TensorMap& map = field.tensor_map();
        const std::vector<int64_t> sizes = Gather(values_, map.sizes());
        if (std::ranges::count(sizes, 0) > 0) break;
        BoundPlan::TensorMapPatch patch{at, PlaceOf(map.address()), &map};
        std::ranges::copy(sizes, patch.sizes.begin());
        std::ranges::copy(Gather(values_, map.strides()), patch.strides.begin());
        bound_.tensor_maps.push_back(patch);
        break;
      }
      default:
        std::ranges::copy(field.constant(), bytes);
    }
    return absl::OkStatus();
  }

  const PlanValues& values_;
  BoundPlan& bound_;
  std::optional<int> last_launch_;
};

absl::Status CheckAlignment(const BoundPlan& bound, int index, Word address) {
  const BoundPlan::Tensor& tensor = bound.tensors[index];
  const v1::TensorOperand& operand = bound.plan->tensors(index);
  if (tensor.extent_bytes == 0) return absl::OkStatus();
  if (address == 0) {
    return InvalidArgument("tensor `{}` has a null address; pass device memory", operand.name());
  }
  if ((address & (tensor.layout.element_bytes - 1)) != 0) {
    return InvalidArgument("tensor `{}` starts at {:#x}, in the middle of a {}; pass a copy",
                           operand.name(), address, operand.dtype());
  }
  if ((address & (operand.alignment() - 1)) != 0) {
    return absl::AbortedError(fmt::format("tensor `{}` must start at a multiple of {} bytes",
                                          operand.name(), operand.alignment()));
  }
  return absl::OkStatus();
}

absl::Status CheckApart(const BoundPlan& bound, std::span<const Word> words, int written,
                        int other) {
  const BoundPlan::Tensor& a = bound.tensors[written];
  const BoundPlan::Tensor& b = bound.tensors[other];
  if (words[written] >= words[other] + b.extent_bytes ||
      words[other] >= words[written] + a.extent_bytes) {
    return absl::OkStatus();
  }
  const v1::TensorOperand& operand = bound.plan->tensors(written);
  const bool may_replace = std::ranges::count(operand.may_replace(), other) > 0;
  if (may_replace && words[written] == words[other] && SameElements(a.layout, b.layout)) {
    return absl::OkStatus();
  }
  if (!MayOverlap(words[written], a.layout, words[other], b.layout)) return absl::OkStatus();
  return InvalidArgument("output `{}` overlaps `{}`; pass other memory for it{}", operand.name(),
                         bound.plan->tensors(other).name(),
                         may_replace ? ", or the very same tensor" : "");
}

}  // namespace

bool BoundPlan::HoldsFor(std::span<const Word> words) const {
  return std::ranges::all_of(assumed, [&](auto& pair) { return words[pair.first] == pair.second; });
}

absl::StatusOr<BoundPlan> Bind(const v1::LaunchPlan& plan, const Operands& operands, int sm_count) {
  KCD_ASSIGN_OR_RETURN(const PlanValues values, Evaluate(plan, operands, sm_count));
  if (const v1::Guard* guard = values.FailedGuard()) {
    const std::string message = values.Explain(*guard);
    return guard->kind() == v1::Guard::KIND_INVALID ? absl::InvalidArgumentError(message)
                                                    : absl::AbortedError(message);
  }

  BoundPlan bound{.plan = &plan};
  for (const v1::Value& value : plan.values()) {
    if (value.op() != v1::Value::OP_SCALAR) continue;
    const size_t word = plan.tensors_size() + value.operand();
    bound.assumed.emplace_back(word, operands.words[word]);
  }
  for (int i = 0; i < plan.tensors_size(); ++i) {
    KCD_ASSIGN_OR_RETURN(auto tensor, BindTensor(plan.tensors(i), operands.layouts[i], values));
    bound.tensors.push_back(std::move(tensor));
  }
  if (values[plan.workspace_bytes()] < 0) return DataLoss("the plan's workspace is negative");
  bound.workspace_bytes = values[plan.workspace_bytes()];

  StepBinder binder(values, bound);
  for (int i = 0; i < plan.steps_size(); ++i) {
    const v1::Step& step = plan.steps(i);
    KCD_RETURN_IF_ERROR(step.has_fill() ? binder.AddFill(step.fill())
                                        : binder.AddLaunch(i, step.launch()));
  }
  return bound;
}

absl::Status CheckPassedAlignment(const BoundPlan& bound, std::span<const Word> words) {
  for (int i = 0; i < bound.plan->tensors_size(); ++i) {
    if (bound.tensors[i].passed) KCD_RETURN_IF_ERROR(CheckAlignment(bound, i, words[i]));
  }
  return absl::OkStatus();
}

absl::Status CheckWords(const BoundPlan& bound, std::span<const Word> words) {
  const v1::LaunchPlan& plan = *bound.plan;
  const int count = plan.tensors_size();
  for (int i = 0; i < count; ++i) KCD_RETURN_IF_ERROR(CheckAlignment(bound, i, words[i]));
  for (int i = 0; i < count; ++i) {
    if (!IsWritten(plan.tensors(i))) continue;
    for (int other = 0; other < count; ++other) {
      if (other != i) KCD_RETURN_IF_ERROR(CheckApart(bound, words, i, other));
    }
  }
  for (int i = 0; i < plan.scalars_size(); ++i) {
    KCD_RETURN_IF_ERROR(
        ScalarWord(plan.scalars(i), static_cast<int64_t>(words[count + i])).status());
  }
  return absl::OkStatus();
}

uint64_t Bases::Resolve(Place place) const {
  const uint64_t base = place.base == Place::kWorkspace   ? workspace
                        : place.base == Place::kFaultWord ? fault_word
                                                          : words[place.base];
  return base + place.offset;
}

void PatchParameters(const BoundPlan& bound, const Bases& bases, char* parameters) {
  for (const auto& [at, place] : bound.addresses) Store(parameters + at, bases.Resolve(place));
  for (const auto& [at, word, dtype] : bound.scalars) {
    if (dtype == DType::kFloat32) {
      Store(parameters + at, static_cast<float>(std::bit_cast<double>(bases.words[word])));
    } else {
      std::memcpy(parameters + at, &bases.words[word], SizeOf(dtype));
    }
  }
}

absl::StatusOr<v1::CompileKernelRequest> RequestFor(const v1::Artifact& artifact,
                                                    const Operands& operands, int sm_count) {
  const v1::LaunchPlan& plan = artifact.plan();
  KCD_ASSIGN_OR_RETURN(const PlanValues values, Evaluate(plan, operands, sm_count));
  v1::CompileKernelRequest request = artifact.provenance().request();
  auto& tensors = *request.mutable_tensors();
  for (int i = 0; i < plan.tensors_size(); ++i) {
    const v1::TensorOperand& operand = plan.tensors(i);
    const std::optional<Layout>& passed = operands.layouts[i];
    const auto found = std::ranges::find(tensors, operand.name(), &v1::Tensor::name);
    if (!passed && found == tensors.end()) continue;

    v1::Tensor& tensor = found == tensors.end() ? *tensors.Add() : *found;
    const Layout layout = passed.value_or(Layout{.sizes = Gather(values, operand.sizes()),
                                                 .strides = Gather(values, operand.strides())});
    tensor.set_name(operand.name());
    tensor.set_dtype(operand.dtype());
    tensor.mutable_shape()->Assign(layout.sizes.begin(), layout.sizes.end());
    tensor.mutable_strides()->Assign(layout.strides.begin(), layout.strides.end());
    const Word address = passed && ExtentBytes(layout) != 0 ? operands.words[i] : 0;
    const Word bits = address | std::max<Word>(kUsualAlignment, operand.alignment());
    tensor.set_alignment(uint32_t{1} << std::countr_zero(bits));
  }
  return request;
}

}  // namespace kcd::client
