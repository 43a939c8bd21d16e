#include "kernels/attention/forward/parts.h"

namespace kcd::attention {
namespace {

constexpr int kSummaryBytes = 12;

}  // namespace

PartialResults::PartialResults(const Context& context, SymInt parts, SymInt splits,
                               int fragment_rows, SymInt packed_heads)
    : context_(context),
      splits_(splits),
      fragment_rows_(fragment_rows),
      packed_heads_(packed_heads),
      summaries_(context.plan.Workspace(parts * kSummaryBytes)),
      sums_(context.plan.Workspace(parts * RoundUp(context.problem.value_dim, 16) * 4)) {}

void PartialResults::Describe(Kernel& kernel) const {
  kernel.Include("attention/mainloop/softmax.cuh");
  kernel.Constant("kFragmentRows", fragment_rows_);
  ParameterStruct& params = kernel.params();
  params.Pointer("RowSummary*", "summaries", summaries_);
  params.Pointer("float*", "sums", sums_);
  params.Int32("heads", context_.problem.heads);
  params.Uint32("packed_heads", packed_heads_);
  if (context_.index != nullptr) {
    attention::Describe(kernel, "partial_splits", context_.index->partial_splits());
  } else {
    params.Int32("splits", splits_);
  }
}

void PartialResults::LaunchCombine(const Outputs& outputs, SymInt blocks) const {
  const Problem& p = context_.problem;
  Kernel combine(context_.plan, "attention_combine", "forward/combine.cuh");
  context_.DescribeProblem(combine);
  Describe(combine);
  DescribeSinks(p, combine);
  combine.View("out", outputs.out, p.value_dim);
  outputs.Describe(combine);
  if (context_.index != nullptr) {
    attention::Describe(combine, "combined_queries", context_.index->combined_queries());
  }
  // A warp loads four parts at once, and small blocks let more rows run together.
  constexpr int kMostWarps = 8;
  combine.LaunchAtMost({blocks},
                       32 * (p.sequences ? kMostWarps : Min(CeilDiv(splits_, 4), kMostWarps)),
                       32 * kMostWarps, 0, true);
}

}  // namespace kcd::attention
