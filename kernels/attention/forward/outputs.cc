#include "kernels/attention/forward/outputs.h"

namespace kcd::attention {

absl::StatusOr<Outputs> DeclareOutputs(const Context& context) {
  const Problem& p = context.problem;
  Outputs outputs;
  PlanTensor like = p.query;
  like.dtype = p.dtype;
  KCD_ASSIGN_OR_RETURN(outputs.out, OutputLike("out", like, p.value.sizes[kFeature],
                                               context.operands, context.plan));
  const auto row_output = [&](const char* name) {
    return TypedOutput(name, DType::kFloat32, p.RowSizes(), context.operands, context.plan);
  };
  if (context.request.return_lse()) {
    KCD_ASSIGN_OR_RETURN(outputs.lse, row_output("lse"));
  }
  if (context.request.return_max_scores()) {
    KCD_ASSIGN_OR_RETURN(outputs.max_scores, row_output("max_scores"));
  }
  return outputs;
}

Context Slice::Within(const Context& whole) const {
  return {whole.request, whole.operands, problem,    whole.mods,
          whole.masking, whole.plan,     whole.index};
}

std::vector<Slice> SliceValues(const Problem& problem, const Outputs& outputs) {
  if (problem.value_dim <= kMostOwnColumns) return {{problem, outputs}};
  const auto slice = [&](int first, int end) {
    Slice part = {problem, outputs};
    part.problem.value_dim = end - first;
    for (PlanTensor* tensor : {&part.problem.value, &part.outputs.out}) {
      tensor->sizes[kFeature] = end - first;
      tensor->byte_offset =
          tensor->byte_offset + tensor->strides[kFeature] * first * SizeOf(tensor->dtype);
    }
    return part;
  };
  const int middle = RoundUp(problem.value_dim, 64) / 2;
  std::vector slices = {slice(0, middle), slice(middle, problem.value_dim)};
  static_cast<RowOutputs&>(slices[1].outputs) = {};
  return slices;
}

}  // namespace kcd::attention
