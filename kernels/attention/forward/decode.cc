#include "kernels/attention/forward/decode.h"

#include <algorithm>
#include <numeric>

#include "kernels/attention/forward/parts.h"

namespace kcd::attention {
namespace {

bool MayKeepFloat8(const Problem& p, PlanBuilder& plan) {
  return p.has_float8_keys() && plan.target().sm >= 89 && p.head_dim <= kMostOwnColumns &&
         p.head_dim % 32 == 0 && p.value_dim % 32 == 0 && HasAlignedRows(p.key, plan) &&
         HasAlignedRows(p.value, plan);
}

bool SuitsLatentKernel(const Context& context, const std::optional<BlockLists>& lists) {
  const Problem& p = context.problem;
  return p.is_latent() && p.has_wide_heads() && p.value_dim % 128 == 0 &&
         (!lists || lists->block.keys % 64 == 0) && !context.mods.MaskIsLong() &&
         !p.has_float8_keys() && context.HopperObstacle({&p.key}).empty();
}

}  // namespace

bool MayDecode(const Context& context) {
  const Problem& p = context.problem;
  // The decoding kernel's rows are not consecutive queries, which dropout's draws need.
  return !context.request.batch_invariant() && !p.dropout &&
         TilesBytes(p, 16, 2 * 16) + SeenKeysBytes(p, 16) <=
             SharedMemoryLimit(context.plan.target());
}

Decoder::Decoder(const Context& context, const Outputs& outputs, const std::string& prefix)
    : context_(context), slices_(SliceValues(context.problem, outputs)) {
  PlanBuilder& plan = context.plan;
  if (!context.problem.sequences) lists_ = context.masking.ListsForDecoding();
  if (SuitsLatentKernel(context, lists_)) {
    form_ = Form::kLatent;
    slices_ = {{context.problem, outputs}};
  } else if (MayKeepFloat8(slices_[0].problem, plan) &&
             MayKeepFloat8(slices_.back().problem, plan)) {
    form_ = Form::kFloat8;
  }
  const Problem& p = slices_[0].problem;
  // Heads can share a fragment only if they share their lists, or their map.
  const SymBool shared = lists_ ? lists_->extent.heads == 1 : !context.mods.MaskDependsOn(kH);
  packed_heads_ = Select(shared, p.heads_per_key_head(), 1);

  std::vector<int> blocks_per_sm = {1, 2, 4};
  if (form_ != Form::kLatent) {
    const bool is_small = SharedBytes(p) - SeenKeysBytes(p, side()) <= 32 << 10;
    stages_ = plan.Choose(prefix + "stages", {is_small ? 3 : 2, 2, 3, 4});
    // This many blocks fit on one multiprocessor. The driver keeps 1 KiB of shared memory for each.
    const int resident =
        std::clamp((SharedMemoryLimit(plan.target()) + 1024) / (SharedBytes(p) + 1024), 1, 12);
    // Splits of sequences differ in length, which a second round of blocks evens out.
    const int usual = p.sequences ? 2 * resident : resident;
    blocks_per_sm = {usual, (usual + 1) / 2, 2 * usual};
  }
  blocks_ = plan.SmCount() * plan.Choose(prefix + "blocks_per_sm", blocks_per_sm);
  if (p.sequences) {
    context.index->Decode({.most_queries = kMostQueriesToDecode,
                           .fragment_rows = side(),
                           .packed_heads = packed_heads_,
                           .splits = Max(blocks_ / (p.heads / packed_heads_), 1),
                           .least_split_keys = least_split_keys(),
                           .finishes_unsplit = finishes_unsplit()});
  }
}

int Decoder::SharedBytes(const Problem& p) const {
  const auto tile = [&](int rows, int columns) { return TileBytes(rows, columns, p.dtype); };
  const int keys = stages_ * side();
  switch (form_) {
    case Form::kPlain:
      return TilesBytes(p, side(), keys) + SeenKeysBytes(p, side());
    case Form::kFloat8:
      return tile(side(), p.head_dim) + tile(keys, p.head_dim / 2) + tile(keys, p.value_dim / 2) +
             SeenKeysBytes(p, side());
    case Form::kLatent:
      // The queries, two runs of keys, the weights, and the rest.
      return tile(3 * side(), p.head_dim) + tile(side(), side()) + 2048;
  }
  return 0;
}

void Decoder::Launch(const std::optional<TileMap>& map) {
  if (context_.problem.sequences) {
    map_ = map && map->tile.keys % side() == 0 ? map : context_.masking.Map({16, 128}, false);
  }
  for (const Slice& slice : slices_) LaunchSlice(slice.Within(context_), slice.outputs);
}

// Also gives `kernel` what query_rows.cuh needs.
void Decoder::DescribeTensors(const Context& context, const Outputs& outputs,
                              Kernel& kernel) const {
  const Problem& p = context.problem;
  kernel.View("out", outputs.out, p.value_dim);
  if (form_ == Form::kLatent) {
    const int box_keys = std::gcd(side(), p.sequences ? p.sequences->page_keys : 0);
    kernel.Boxes("key", p.key, box_keys, p.sequences != nullptr);
    kernel.Constant("kBoxKeys", box_keys);
    kernel.View("query", p.query, p.head_dim);
    DescribeQueryRows(context, outputs, {.no_calls = true}, kernel);
    return;
  }
  if (form_ == Form::kFloat8) {
    kernel.View("query", p.query, p.head_dim, p.dtype);
    kernel.View("key", InPairs(p.key), p.head_dim / 2);
    kernel.View("value", InPairs(p.value), p.value_dim / 2);
  } else {
    DescribeInputViews(p, kernel);
  }
  DescribeQueryRows(context, outputs, {}, kernel);
  kernel.Flag("kFinishesUnsplit", finishes_unsplit());
  kernel.Constant("kStages", stages_);
  kernel.Flag("kKeepsFloat8", form_ == Form::kFloat8);
}

void Decoder::LaunchSlice(const Context& context, const Outputs& outputs) {
  const Problem& p = context.problem;
  PlanBuilder& plan = context.plan;
  const SequenceIndex* index = context.index;
  const bool is_latent = form_ == Form::kLatent;
  const SymInt packs = p.heads / packed_heads_;
  const SymInt fragments = CeilDiv(p.queries * packed_heads_, side());
  SymInt columns, splits = 1, parts, combining_blocks;
  if (index != nullptr) {
    columns = index->splits()->capacity * packs;
    parts = index->partial_splits().capacity * packs * side();
    combining_blocks = Min(index->combined_queries()->capacity * p.heads, 8 * plan.SmCount());
  } else {
    columns = p.batch * fragments * packs;
    splits = Max(Min(blocks_ / columns, p.keys / least_split_keys()), 1);
    combining_blocks = Select(splits == (finishes_unsplit() ? 1 : 0), 0, Product(p.RowSizes()));
    parts = combining_blocks * splits;
  }
  const PartialResults partial(context, parts, splits, side(), packed_heads_);

  Kernel decode(plan, "attention_decode", is_latent ? "forward/latent.cuh" : "forward/decode.cuh");
  DescribeTensors(context, outputs, decode);
  partial.Describe(decode);
  decode.Constant("kRunKeys", side());
  decode.Flag("kHasSpareRegisters", false);
  decode.Flag("kMasksAreStored", false);
  decode.Flag("kHasLists", lists_.has_value());
  decode.Constant("kBlockQueries", lists_ ? lists_->block.queries : 0);
  decode.Constant("kBlockKeys", lists_ ? lists_->block.keys : 0);
  decode.Constant("kMapKeys", map_ ? map_->tile.keys : 0);
  if (map_) Describe(decode, "map", map_);
  if (index != nullptr) Describe(decode, "splits", index->splits());
  Describe(decode, lists_);
  decode.params().Int32("key_blocks", lists_ ? CeilDiv(p.keys, lists_->block.keys) : 0);
  decode.params().Uint32("fragments", fragments);
  const bool follows_own_kernel = index != nullptr || (lists_ && !context.masking.has_lists());
  decode.Launch({columns, splits}, is_latent ? 256 : 32, SharedBytes(p), follows_own_kernel);
  partial.LaunchCombine(outputs, combining_blocks);
}

}  // namespace kcd::attention
