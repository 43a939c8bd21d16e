#include "kernels/attention/common/problem.h"

#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/attention/common/sequences.h"

namespace kcd::attention {
namespace {

absl::StatusOr<PlanTensor> ReadInput(const std::string& name, const Operands& operands,
                                     PlanBuilder& plan) {
  const TensorSpec* spec = operands.FindTensor(name);
  if (spec == nullptr) {
    return InvalidArgument("attention needs a tensor named `{}`; add it to `tensors`", name);
  }
  if (spec->shape.size() != 4) {
    return InvalidArgument(
        "tensor `{}` has shape {}; attention needs four dimensions: [batch, heads, length, head "
        "dim]",
        name, ShapeText(spec->shape));
  }
  return plan.Input(*spec);
}

absl::StatusOr<PlanTensor> ReadValue(const v1::Attention& request, const PlanTensor& key,
                                     const Operands& operands, PlanBuilder& plan) {
  if (request.value_columns() == 0) return ReadInput("value", operands, plan);
  if (request.backward() || operands.FindTensor("value") != nullptr) {
    return InvalidArgument(
        "attention.value_columns is for a forward pass with no tensor `value`; remove the field, "
        "and pass that view of `key` as `value`");
  }
  PlanTensor value = key;
  value.name = "value";
  value.sizes[kFeature] = request.value_columns();
  KCD_RETURN_IF_ERROR(plan.Require(value.sizes[kFeature] <= key.sizes[kFeature],
                                   "attention.value_columns is {}, but `key` has only {}",
                                   {value.sizes[kFeature], key.sizes[kFeature]}));
  return value;
}

absl::Status CheckDTypes(const Problem& p, bool backward) {
  if (p.dtype != DType::kFloat16 && p.dtype != DType::kBFloat16 && p.dtype != DType::kFloat32) {
    return InvalidArgument(
        "tensor `query` is {}; attention takes float16, bfloat16 or float32, or float8_e4m3fn",
        Name(p.dtype));
  }
  if (p.key.dtype == DType::kFloat8E4M3 && p.value.dtype == p.key.dtype) {
    if (p.dtype != DType::kFloat32 && !backward) return absl::OkStatus();
    return InvalidArgument(
        "`key` and `value` are float8, which only the forward pass takes, under a float8 or "
        "16-bit `query`; convert them to {}",
        Name(p.dtype));
  }
  for (const PlanTensor* other : {&p.key, &p.value}) {
    if (other->dtype != p.query.dtype) {
      return InvalidArgument("tensor `{}` is {} but `query` is {}; convert one", other->name,
                             Name(other->dtype), Name(p.query.dtype));
    }
  }
  return absl::OkStatus();
}

absl::Status RequireShapesFit(const v1::Attention& request, const Problem& p, PlanBuilder& plan) {
  const std::vector<SymInt>& key = p.key.sizes;
  const std::vector<SymInt>& value = p.value.sizes;
  KCD_RETURN_IF_ERROR(plan.Require(
      key[kBatch] == value[kBatch] && key[kHead] == value[kHead] &&
          key[kPosition] == value[kPosition],
      "`key` is [{}, {}, {}, ...] but `value` is [{}, {}, {}, ...]; their batch, heads and length "
      "must be equal",
      {key[0], key[1], key[2], value[0], value[1], value[2]}));
  KCD_RETURN_IF_ERROR(
      plan.Require(key[kBatch] == p.batch || key[kBatch] == 1 || SymBool(request.has_sequences()),
                   "`query` has a batch of {} but `key` of {}; make key's the "
                   "same, or 1",
                   {p.batch, key[kBatch]}));
  KCD_RETURN_IF_ERROR(plan.Require(p.heads_per_key_head() * key[kHead] == p.heads,
                                   "`query` has {} heads and `key` has {}; query's must be a "
                                   "multiple of key's. Is the layout [batch, heads, length, head "
                                   "dim]?",
                                   {p.heads, key[kHead]}));
  KCD_RETURN_IF_ERROR(plan.Require(p.query.sizes[kFeature] == key[kFeature],
                                   "`query` has head dim {} but `key` has {}; they must be equal",
                                   {p.query.sizes[kFeature], key[kFeature]}));
  for (const PlanTensor* tensor : {&p.query, &p.value}) {
    const SymInt size = tensor->sizes[kFeature];
    const bool is_query = tensor == &p.query;
    const int most = is_query && !request.backward() ? kMaxForwardKeyDim : kMaxHeadDim;
    KCD_RETURN_IF_ERROR(plan.Require(
        size >= 1 && size <= most,
        fmt::format("`{}` has head dim {{}}; {} takes 1 to {}. Is the layout [batch, heads, "
                    "length, head dim]?",
                    tensor->name,
                    is_query && request.backward() ? "the backward pass" : "attention", most),
        {size}));
  }
  return absl::OkStatus();
}

std::vector<SymInt> ContiguousStrides(std::span<const SymInt> sizes) {
  std::vector<int> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  return DenseStrides(sizes, order);
}

absl::Status CheckDType(const TensorSpec* described, DType dtype) {
  if (described == nullptr || described->dtype == dtype) return absl::OkStatus();
  return InvalidArgument("tensor `{}` is {}; it must be {}", described->name,
                         Name(described->dtype), Name(dtype));
}

absl::StatusOr<Dropout> ReadDropout(double probability, const Operands& operands,
                                    PlanBuilder& plan) {
  if (!(probability > 0 && probability <= 1)) {
    return InvalidArgument("attention.dropout is {}; give a probability from 0 to 1", probability);
  }
  const TensorSpec* spec = operands.FindTensor("dropout_seed");
  if (spec == nullptr || spec->dtype != DType::kInt64 || spec->shape.size() != 1) {
    return InvalidArgument(
        "attention.dropout needs a tensor named `dropout_seed`, int64 [1]; add it to `tensors`");
  }
  Dropout dropout = {plan.Input(*spec), static_cast<int>(std::lround(probability * 0x1p16))};
  KCD_RETURN_IF_ERROR(plan.Require(dropout.seed.sizes[0] == 1,
                                   "`dropout_seed` has {} elements; give it one",
                                   {dropout.seed.sizes[0]}));
  return dropout;
}

absl::StatusOr<std::optional<PlanTensor>> ReadScale(std::string_view field, const std::string& name,
                                                    const Problem& p, NamedOperands& named,
                                                    PlanBuilder& plan) {
  KCD_ASSIGN_OR_RETURN(
      std::optional<PlanTensor> scale,
      named.Tensor(field, name, {DType::kFloat32, 2, "[batch or 1, key's heads or 1]"}));
  if (!scale) return scale;
  if (!p.has_float8_keys()) {
    return InvalidArgument("attention.{} is for a float8 `key` and `value`, but they are {}", field,
                           Name(p.key.dtype));
  }
  const SymInt batch = scale->sizes[0], heads = scale->sizes[1];
  KCD_RETURN_IF_ERROR(plan.Require(
      (batch == 1 || batch == p.batch) && (heads == 1 || heads == p.key.sizes[kHead]),
      fmt::format(
          "`{}` is [{{}}, {{}}]; make it [{{}} or 1, {{}} or 1], for the batch and the keys' "
          "heads",
          name),
      {batch, heads, p.batch, p.key.sizes[kHead]}));
  return scale;
}

}  // namespace

absl::Status CheckTarget(const Target& target) {
  if (target.sm >= 80) return absl::OkStatus();
  return InvalidArgument("target: attention needs sm_80 (an A100) or later, and this is {}",
                         target.Name());
}

absl::Status CheckNamesFree(const Operands& captured,
                            const std::function<bool(std::string_view)>& reserved) {
  std::vector<std::string_view> names;
  names.reserve(captured.tensors.size() + captured.scalars.size());
  for (const TensorSpec& tensor : captured.tensors) names.push_back(tensor.name);
  for (const ScalarSpec& scalar : captured.scalars) names.push_back(scalar.name);
  for (const std::string_view name : names) {
    if (reserved(name)) {
      return InvalidArgument(
          "the name `{}` is reserved, and this request has no use for it; rename or remove that "
          "operand, or set the option that uses it",
          name);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Problem> ReadProblem(const v1::Attention& request, const Operands& operands,
                                    NamedOperands& named, PlanBuilder& plan) {
  Problem p;
  KCD_ASSIGN_OR_RETURN(p.query, ReadInput("query", operands, plan));
  KCD_ASSIGN_OR_RETURN(p.key, ReadInput("key", operands, plan));
  KCD_ASSIGN_OR_RETURN(p.value, ReadValue(request, p.key, operands, plan));
  p.dtype = p.query.dtype == DType::kFloat8E4M3 ? DType::kBFloat16 : p.query.dtype;
  p.batch = p.query.sizes[kBatch];
  p.heads = p.query.sizes[kHead];
  p.queries = p.query.sizes[kPosition];
  p.keys = p.key.sizes[kPosition];
  KCD_RETURN_IF_ERROR(CheckDTypes(p, request.backward()));
  KCD_RETURN_IF_ERROR(RequireShapesFit(request, p, plan));
  if (request.has_sequences()) {
    KCD_ASSIGN_OR_RETURN(Sequences sequences, ReadSequences(request, p, named, plan));
    p.batch = sequences.batch;
    p.queries = sequences.query.most;
    p.keys = sequences.key.most;
    p.sequences = std::make_shared<const Sequences>(std::move(sequences));
  }
  KCD_RETURN_IF_ERROR(RequireWithinLimits(p, plan));
  p.head_dim = static_cast<int>(p.query.sizes[kFeature].Specialise());
  p.value_dim = static_cast<int>(p.value.sizes[kFeature].Specialise());
  p.scale = static_cast<float>(request.has_scale() ? request.scale() : 1 / std::sqrt(p.head_dim));
  if (!std::isfinite(p.scale)) {
    return InvalidArgument("attention.scale is {}; give a finite float32", request.scale());
  }
  if (request.dropout() != 0) {
    KCD_ASSIGN_OR_RETURN(p.dropout, ReadDropout(request.dropout(), operands, plan));
  }
  KCD_ASSIGN_OR_RETURN(p.sinks,
                       named.Tensor("sinks", request.sinks(), {DType::kFloat32, 1, "[heads]"}));
  if (p.sinks) {
    KCD_RETURN_IF_ERROR(plan.Require(
        p.sinks->sizes[0] == p.heads,
        fmt::format("`{}` has {{}} elements; give it one for each of the query's {{}} heads",
                    p.sinks->name),
        {p.sinks->sizes[0], p.heads}));
  }
  KCD_ASSIGN_OR_RETURN(p.key_scale, ReadScale("key_scale", request.key_scale(), p, named, plan));
  KCD_ASSIGN_OR_RETURN(p.value_scale,
                       ReadScale("value_scale", request.value_scale(), p, named, plan));
  return p;
}

absl::StatusOr<PlanTensor> OptionalInput(const std::string& name, DType dtype,
                                         std::span<const SymInt> sizes, const Operands& operands,
                                         PlanBuilder& plan) {
  if (const TensorSpec* described = operands.FindTensor(name)) {
    KCD_RETURN_IF_ERROR(CheckDType(described, dtype));
    if (described->shape.size() != sizes.size()) {
      return InvalidArgument("tensor `{}` has shape {}; it must have {} dimensions, such as {}",
                             name, ShapeText(described->shape), sizes.size(),
                             ShapeText(Examples(sizes)));
    }
    return plan.Input(*described);
  }
  return plan.Input({name, dtype, Examples(sizes), Examples(ContiguousStrides(sizes)), 16});
}

absl::StatusOr<PlanTensor> TypedOutput(const std::string& name, DType dtype,
                                       std::span<const SymInt> sizes, const Operands& operands,
                                       PlanBuilder& plan, std::span<const SymInt> strides) {
  const TensorSpec* described = operands.FindTensor(name);
  KCD_RETURN_IF_ERROR(CheckDType(described, dtype));
  if (!strides.empty()) return plan.Output(name, dtype, sizes, strides, described);
  return plan.Output(name, dtype, sizes, ContiguousStrides(sizes), described);
}

absl::Status RequireWithinLimits(const Extent& extent, PlanBuilder& plan) {
  const SymInt longest = Max(extent.queries, extent.keys);
  KCD_RETURN_IF_ERROR(
      plan.Require(longest <= kMaxLength,
                   fmt::format("a length of {{}} is past the limit of {}", kMaxLength), {longest}));
  // Kernels count their tiles, of 16 positions or more, in an int.
  const SymInt heads = Min(extent.batch, kMaxLength + 1) * Min(extent.heads, kMaxLength + 1);
  return plan.Require(heads <= kMaxLength / Max(CeilDiv(longest, 16), 1),
                      "a batch of {} with {} heads and length {} is past the limit of 16 billion "
                      "positions; split the batch",
                      {extent.batch, extent.heads, longest});
}

absl::StatusOr<PlanTensor> OutputLike(const std::string& name, const PlanTensor& like,
                                      SymInt features, const Operands& operands,
                                      PlanBuilder& plan) {
  const std::array<SymInt, 4> sizes = {like.sizes[0], like.sizes[1], like.sizes[2], features};
  std::array<SymInt, 4> strides = {features, features, features, 1};
  // A broadcast dimension, with its stride of 0, counts as the outermost.
  const auto rank = [&](int dim) {
    return Select(like.strides[dim] == 0, std::numeric_limits<int64_t>::max(), like.strides[dim]);
  };
  for (int outer = 0; outer < kFeature; ++outer) {
    for (int inner = outer + 1; inner < kFeature; ++inner) {
      const SymBool swapped = rank(outer) < rank(inner);
      strides[outer] = strides[outer] * Select(swapped, 1, Max(sizes[inner], 1));
      strides[inner] = strides[inner] * Select(swapped, Max(sizes[outer], 1), 1);
    }
  }
  return TypedOutput(name, like.dtype, sizes, operands, plan, strides);
}

PlanTensor InPairs(PlanTensor tensor) {
  tensor.dtype = DType::kFloat16;
  tensor.sizes[kFeature] = tensor.sizes[kFeature] / 2;
  for (int dim = 0; dim < kFeature; ++dim) tensor.strides[dim] = tensor.strides[dim] / 2;
  return tensor;
}

bool HasAlignedRows(const PlanTensor& tensor, PlanBuilder& plan) {
  // TMA's limit on a stride.
  constexpr int64_t kMaxStrideBytes = int64_t{1} << 40;
  const int element = SizeOf(tensor.dtype);
  const int chunk = 16 / element;
  SymBool aligned = tensor.sizes[kFeature] % chunk == 0 && tensor.strides[kFeature] == 1;
  for (int dim = 0; dim < kFeature; ++dim) {
    const SymInt stride = tensor.strides[dim];
    aligned = aligned && (tensor.sizes[dim] <= 1 ||
                          (stride % chunk == 0 && stride < kMaxStrideBytes / element));
  }
  const std::string meaning =
      fmt::format("the rows of `{}` are contiguous, aligned multiples of 16 bytes", tensor.name);
  return tensor.example_alignment >= 16 && aligned.Decide(meaning) && plan.Aligned(tensor, 16);
}

}  // namespace kcd::attention
