#include "kernels/attention/backward/captured_gradients.h"

#include <fmt/format.h>

#include <set>

#include "base/text.h"

namespace kcd::attention {

absl::StatusOr<std::vector<WideSums>> DeclareCapturedGradients(const Context& context) {
  constexpr std::string_view kField = "attention.captured_gradients";
  const bool wide = context.problem.dtype == DType::kFloat32;
  std::vector<WideSums> wide_sums;
  std::set<std::string_view> seen;
  for (const std::string& name : context.request.captured_gradients()) {
    const PlanTensor* tensor = context.mods.CapturedTensor(name);
    if (tensor == nullptr || !IsFloat(tensor->dtype)) {
      return InvalidArgument(
          "{}: {} is not a float tensor for the mods; list one of those. A scalar that needs a "
          "gradient must be a 0-d tensor",
          kField, Quoted(name));
    }
    if (!seen.insert(name).second) return InvalidArgument("{}: `{}` is listed twice", kField, name);
    KCD_ASSIGN_OR_RETURN(const PlanTensor gradient,
                         TypedOutput("grad_" + name, DType::kFloat32, tensor->sizes,
                                     context.operands, context.plan));
    const SymInt count = Product(gradient.sizes);
    KCD_RETURN_IF_ERROR(context.plan.Require(
        count == 0 || LastOffset(gradient) == count - 1,
        fmt::format("`{}` has gaps between its elements; pass a contiguous tensor",
                    gradient.name)));
    const v1::Address result = context.plan.AddressOf(gradient);
    const v1::Address sums = wide ? context.plan.Workspace(count * 8) : result;
    if (wide) wide_sums.push_back({sums, result, count});
    context.plan.Fill(sums, count * (wide ? 2 : 1), 0);
    KCD_RETURN_IF_ERROR(context.mods.WantGradient(*tensor, gradient, sums, wide));
  }
  return wide_sums;
}

void LaunchNarrow(const Context& context, const WideSums& wide) {
  constexpr int kThreads = 256;
  Kernel kernel(context.plan, "attention_narrow", "backward/narrow.cuh");
  kernel.params().Pointer("const double*", "sums", wide.sums);
  kernel.params().Pointer("float*", "gradient", wide.gradient);
  kernel.params().Int64("count", wide.count);
  kernel.Launch({CeilDiv(wide.count, kThreads)}, kThreads);
}

}  // namespace kcd::attention
