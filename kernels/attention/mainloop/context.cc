#include "kernels/attention/mainloop/context.h"

#include <algorithm>

namespace kcd::attention {

std::string Context::HopperObstacle(std::initializer_list<const PlanTensor*> tensors) const {
  if (request.portable()) return "the request asks for it";
  if (plan.target().sm != 90) return "the target is not sm_90a";
  if (problem.dtype == DType::kFloat32) return "the dtype is float32";
  if (mods.ScoreIsLong() || (mods.MaskIsLong() && !masking.StoresMasks())) {
    return "a mod is so long that it is called, which would serialise wgmma";
  }
  for (const PlanTensor* tensor : tensors) {
    if (!HasAlignedRows(*tensor, plan)) {
      return fmt::format("the rows of `{}` are not contiguous, aligned multiples of 16 bytes",
                         tensor->name);
    }
  }
  return "";
}

bool Context::ChooseHopper(const std::string& obstacle) const {
  plan.Setting("path", obstacle.empty() ? "hopper" : "portable");
  plan.Setting("path_reason",
               obstacle.empty() ? "16-bit tensors with aligned rows, on sm_90a" : obstacle);
  return obstacle.empty();
}

void Context::DescribeProblem(Kernel& kernel) const {
  kernel.Type("Element", problem.dtype);
  kernel.Constant("kHeadDim", problem.head_dim);
  kernel.Constant("kValueDim", problem.value_dim);
  kernel.Constant("kPaddedHeadDim", RoundUp(problem.head_dim, 16));
  kernel.Constant("kPaddedValueDim", RoundUp(problem.value_dim, 16));
  kernel.Flag("kTf32", request.allow_tf32() && problem.dtype == DType::kFloat32);
  ParameterStruct& params = kernel.params();
  params.Float("scale", problem.scale);
  params.Int32("queries", problem.queries);
  params.Int32("keys", problem.keys);
  params.Uint32("heads_per_key_head", problem.heads_per_key_head());
  DescribeSequences(problem, kernel);
}

void Context::DescribeQueryPieces(Kernel& kernel) const {
  if (index != nullptr) {
    index->DescribeQueryPieces(kernel);
  } else {
    kernel.Constant("kPieceQueries", 1);
  }
}

void Context::DescribeDropout(Kernel& kernel) const {
  const std::optional<Dropout>& dropout = problem.dropout;
  kernel.Flag("kDropout", dropout.has_value());
  ParameterStruct& params = kernel.params();
  params.Pointer("const unsigned long long*", "dropout_seed",
                 dropout ? std::optional(plan.AddressOf(dropout->seed)) : std::nullopt);
  // A threshold of 2^16 does not fit, but then the scale is 0.
  params.Uint32("dropout_threshold",
                dropout ? int64_t{std::min(dropout->dropped, 0xffff)} << 16 : 0);
  params.Float("dropout_scale", dropout ? dropout->Scale() : 1);
}

void Context::RecordTile(TileSize tile) const {
  plan.Setting("tile", fmt::format("{} queries x {} keys", tile.queries, tile.keys));
}

}  // namespace kcd::attention
