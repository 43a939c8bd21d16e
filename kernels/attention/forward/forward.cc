#include "kernels/attention/forward/forward.h"

#include "kernels/attention/forward/decode.h"
#include "kernels/attention/forward/hopper.h"
#include "kernels/attention/forward/tiling.h"

namespace kcd::attention {
namespace {

WalkShape ChoosePortableShape(const Context& context) {
  PlanBuilder& plan = context.plan;
  WalkShape shape = WalkShape::Default(context, WalkShape::kSeenKeys);
  shape.tile.queries = plan.Choose("tile_queries", {shape.tile.queries, 64, 128});
  shape.tile.keys = plan.Choose("tile_keys", {shape.tile.keys, 32, 64});
  // Two fragments in a warp halve its reads of shared memory, if its registers can hold them.
  if (HasSmallRows(context.problem) && context.TileModsAreLight()) {
    shape.fragments = plan.Choose("warp_queries", {32, 16}) / 16;
  }
  return shape;
}

std::optional<TileMap> LaunchPortable(const Context& whole, const Outputs& outputs,
                                      const std::vector<Slice>& slices) {
  const WalkShape shape = ChoosePortableShape(slices[0].Within(whole));
  whole.RecordTile(shape.tile);
  LaunchIndex(whole, outputs, shape.tile);
  Tiling tiling;
  for (const Slice& slice : slices) {
    const Context context = slice.Within(whole);
    const Problem& p = slice.problem;
    Kernel kernel(context.plan, "attention_forward", "forward/portable.cuh");
    kernel.View("out", slice.outputs.out, p.value_dim);
    shape.Describe(p, kernel);
    DescribeQueryRows(context, slice.outputs, context.TileMods(false), kernel);
    tiling = DescribeTiles(context, shape.tile, PlainOrder(context, shape.tile), kernel);
    kernel.Launch({tiling.tiles}, shape.threads(), shape.SharedBytes(p), tiling.may_start_early);
  }
  return tiling.map;
}

// Whether some sequences may have few queries and many keys, beside others that fill tiles.
bool MayMixDecoding(const Problem& p) {
  if (!p.sequences) return false;
  const Sequences& s = *p.sequences;
  if (!s.query.starts && !s.query.lengths) return false;
  return s.page_table || s.key_entries ||
         !(s.query.rows == s.key.rows).Decide("there are as many rows of queries as of keys");
}

}  // namespace

absl::Status PlanForward(const Context& context) {
  const Problem& p = context.problem;
  KCD_ASSIGN_OR_RETURN(const Outputs outputs, DeclareOutputs(context));
  const std::vector<Slice> slices = SliceValues(p, outputs);
  const bool may_decode = MayDecode(slices[0].Within(context));
  const std::string few = fmt::format("there are at most {} queries", kMostQueriesToDecode);
  if (may_decode && (p.query.sizes[kPosition] <= kMostQueriesToDecode).Decide(few)) {
    context.plan.Setting("path", "decode");
    context.plan.Setting("path_reason", few);
    Decoder decoder(context, outputs, "");
    LaunchIndex(context, outputs, std::nullopt);
    decoder.Launch(std::nullopt);
    return absl::OkStatus();
  }
  const bool hopper = context.ChooseHopper(HopperObstacle(context, outputs));
  std::optional<Decoder> decoder;
  if (may_decode && MayMixDecoding(p)) {
    context.plan.Setting("decoded", fmt::format("sequences in which {}", few));
    decoder.emplace(context, outputs, "decode_");
  }
  const std::optional<TileMap> map =
      hopper ? LaunchHopper(context, outputs) : LaunchPortable(context, outputs, slices);
  if (decoder) decoder->Launch(map);
  return absl::OkStatus();
}

}  // namespace kcd::attention
