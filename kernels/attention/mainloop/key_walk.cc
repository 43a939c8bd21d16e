#include "kernels/attention/mainloop/key_walk.h"

#include <algorithm>

namespace kcd::attention {

void RowOutputs::Describe(Kernel& kernel) const {
  kernel.Flag("kWritesMax", max_scores.has_value());
  kernel.Rows("lse", lse);
  kernel.Rows("max_scores", max_scores);
}

void DescribeQueryRows(const Context& context, const RowOutputs& outputs, const Mods::Use& use,
                       Kernel& kernel) {
  const Problem& p = context.problem;
  context.DescribeProblem(kernel);
  context.DescribeDropout(kernel);
  context.mods.WriteForward(kernel, use);
  outputs.Describe(kernel);
  kernel.Flag("kHidesKeys", context.masking.MasksAnything() || context.mods.has_score_mod());
  kernel.params().Int32("key_batch_step", p.key_batch_step());
  DescribeSinks(p, kernel);
  kernel.Flag("kScalesKeys", p.key_scale.has_value());
  kernel.Flag("kScalesValues", p.value_scale.has_value());
  kernel.Heads("key_scale", p.key_scale);
  kernel.Heads("value_scale", p.value_scale);
}

void DescribeSinks(const Problem& p, Kernel& kernel) {
  kernel.Flag("kHasSinks", p.sinks.has_value());
  kernel.Heads("sinks", p.sinks);
}

void DescribeInputViews(const Problem& p, Kernel& kernel) {
  kernel.View("query", p.query, p.head_dim, p.dtype);
  kernel.View("key", p.key, p.head_dim, p.dtype);
  kernel.View("value", p.value, p.value_dim, p.dtype);
}

WorkOrder OrderOfQueryTiles(const Context& context, SymInt tiles_per_head, SymInt packed,
                            SymInt splits) {
  const Problem& p = context.problem;
  const SymInt streamed = p.keys * (p.head_dim + p.value_dim) * SizeOf(p.dtype);
  return WorkOrder::Of((p.sequences ? 1 : p.batch) * splits, p.heads / packed, tiles_per_head,
                       p.heads_per_key_head() / packed, streamed, context.masking.MasksAnything(),
                       context.plan);
}

int TilesBytes(const Problem& p, int queries, int keys) {
  return TileBytes(queries + keys, RoundUp(p.head_dim, 16), p.dtype) +
         TileBytes(keys, RoundUp(p.value_dim, 16), p.dtype);
}

int SeenKeysBytes(const Problem& p, int keys) {
  return RoundUp(4 * keys, p.dtype == DType::kFloat32 ? 16 : 1024);
}

bool HasSmallRows(const Problem& p) {
  return p.dtype != DType::kFloat32 && std::max(p.head_dim, p.value_dim) <= 128;
}

WalkShape WalkShape::Default(const Context& context, Extra extra) {
  const Problem& p = context.problem;
  WalkShape shape = {extra, {HasSmallRows(p) ? 128 : 64, p.dtype == DType::kFloat32 ? 32 : 64}};
  while (shape.tile.queries > 16 &&
         shape.SharedBytes(p) > SharedMemoryLimit(context.plan.target())) {
    (shape.tile.keys > 16 ? shape.tile.keys : shape.tile.queries) /= 2;
  }
  return shape;
}

int WalkShape::SharedBytes(const Problem& p) const {
  return TilesBytes(p, tile.queries, tile.keys) +
         (extra == kGradOut ? TileBytes(tile.queries, RoundUp(p.value_dim, 16), p.dtype)
                            : SeenKeysBytes(p, tile.keys));
}

void WalkShape::Describe(const Problem& p, Kernel& kernel) const {
  DescribeInputViews(p, kernel);
  kernel.Constant("kTileKeys", tile.keys);
  kernel.Constant("kFragments", fragments);
  kernel.Flag("kHasSpareRegisters", false);
}

}  // namespace kcd::attention
