#include "kernels/attention/forward/forward.h"

#include <algorithm>

#include "kernels/attention/mainloop/key_walk.h"

namespace kcd::attention {
namespace {

constexpr int kMostQueriesToDecode = 16;

std::string FewQueries() {
  return fmt::format("there are at most {} queries", kMostQueriesToDecode);
}

struct Outputs : RowOutputs {
  PlanTensor out;
};

absl::StatusOr<Outputs> DeclareOutputs(const Context& context) {
  const Problem& p = context.problem;
  Outputs outputs;
  KCD_ASSIGN_OR_RETURN(outputs.out, OutputLike("out", p.query, p.value.sizes[kFeature],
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

struct Tiling {
  SymInt tiles;
  std::optional<TileMap> map;
};

// Gives a kernel that loops over tiles of queries its map, its masks and its order of work.
Tiling DescribeTiles(const Context& context, TileSize tile, Kernel& kernel) {
  const Problem& p = context.problem;
  const std::optional<TileMap> map = context.masking.Map(tile, false);
  context.RecordTile(tile);
  context.masking.DescribeMasks(kernel, map, true);
  kernel.Flag("kMapped", map.has_value());
  Describe(kernel, "map", map);
  const WorkOrder order = OrderOfQueryTiles(context, CeilDiv(p.queries, tile.queries));
  kernel.Order(order);
  return {order.tiles(), map};
}

struct HopperShape {
  int consumer_groups = 2;
  int tile_keys = 128;
  int stages = 2;
  int query_stages = 2;
  int out_columns = 128;
  // Whether Q stays in registers, which spares Q K' a third of its reads of shared memory.
  bool holds_queries = false;

  int tile_queries() const { return 64 * consumer_groups; }

  // Whether a thread can hold its output, its scores and their packed weights.
  bool HasRegistersFor(const Problem& p, int keys) const {
    return RoundUp(p.value_dim, 64) / 2 + keys / 2 + keys / 4 <= (consumer_groups == 2 ? 176 : 128);
  }

  int SharedBytes(const Problem& p) const {
    constexpr int kBarrierBytes = 1024;
    return TilesBytes(p, query_stages * tile_queries(), stages * tile_keys) +
           TileBytes(tile_queries(), out_columns, p.dtype) + kBarrierBytes;
  }
};

HopperShape ChooseHopperShape(const Context& context) {
  const Problem& p = context.problem;
  PlanBuilder& plan = context.plan;
  HopperShape shape;
  if (p.value_dim <= 64) shape.out_columns = 64;
  // A small head dim leaves the tensor cores waiting for the softmax, which a third warpgroup
  // hides. That warpgroup costs registers, and a tile of 192 queries would straddle the caller's
  // blocks.
  const bool third = std::max(p.head_dim, p.value_dim) <= 64 && context.TileModsAreLight() &&
                     !p.dropout && !context.masking.has_lists();
  shape.consumer_groups = plan.Choose("tile_queries", {third ? 192 : 128, 128, 192}) / 64;
  const bool wide = shape.HasRegistersFor(p, 128) && p.head_dim <= 192;
  shape.tile_keys = plan.Choose("tile_keys", {wide ? 128 : 64, 64});
  if (!shape.HasRegistersFor(p, shape.tile_keys)) {
    plan.RefuseConfiguration("the tile does not fit the registers");
  }
  shape.stages = plan.Choose("stages", {2, 3, 4});
  shape.holds_queries = shape.consumer_groups == 2 &&
                        std::max(p.head_dim, p.value_dim) <= (p.dropout ? 64 : 128) &&
                        !context.mods.has_score_mod() && context.TileModsAreLight();
  const auto fits = [&] { return shape.SharedBytes(p) <= SharedMemoryLimit(plan.target()); };
  if (!fits()) shape.query_stages = 1;
  if (!fits()) shape.out_columns = 64;
  return shape;
}

void LaunchHopper(const Context& context, const Outputs& outputs) {
  const Problem& p = context.problem;
  const HopperShape shape = ChooseHopperShape(context);
  Kernel kernel(context.plan, "attention_forward", "forward/hopper.cuh");
  kernel.Boxes("query", p.query, shape.tile_queries());
  kernel.Boxes("key", p.key, shape.tile_keys);
  kernel.Boxes("value", p.value, shape.tile_keys);
  kernel.Boxes("out", outputs.out, 16);
  DescribeQueryRows(context, outputs, context.TileMods(true), kernel);
  const auto [tiles, map] = DescribeTiles(context, {shape.tile_queries(), shape.tile_keys}, kernel);
  kernel.params().Pointer("unsigned*", "work_counter",
                          map ? std::optional(map->counter) : std::nullopt);
  kernel.Constant("kTileKeys", shape.tile_keys);
  kernel.Constant("kConsumerGroups", shape.consumer_groups);
  kernel.Constant("kStages", shape.stages);
  kernel.Constant("kQueryStages", shape.query_stages);
  kernel.Constant("kOutColumns", shape.out_columns);
  kernel.Flag("kHasSpareRegisters", shape.consumer_groups == 2 && p.value_dim <= 128);
  kernel.Flag("kHoldsQueries", shape.holds_queries);
  kernel.Constant("kConsumerRegisters", shape.consumer_groups == 2 ? 232 : 160);
  kernel.Constant("kProducerRegisters", shape.consumer_groups == 2 ? 40 : 32);
  kernel.Launch({Min(tiles, context.plan.SmCount())}, (shape.consumer_groups + 1) * 128,
                shape.SharedBytes(p), map.has_value());
}

void LaunchPortable(const Context& context, const Outputs& outputs) {
  const Problem& p = context.problem;
  PlanBuilder& plan = context.plan;
  WalkShape shape = WalkShape::Default(context, WalkShape::kSeenKeys);
  shape.tile.queries = plan.Choose("tile_queries", {shape.tile.queries, 64, 128});
  shape.tile.keys = plan.Choose("tile_keys", {shape.tile.keys, 32, 64});
  // Two fragments in a warp halve its reads of shared memory, if its registers can hold them.
  if (HasSmallRows(p) && context.TileModsAreLight()) {
    shape.fragments = plan.Choose("warp_queries", {32, 16}) / 16;
  }
  Kernel kernel(plan, "attention_forward", "forward/portable.cuh");
  kernel.View("out", outputs.out, p.value_dim);
  shape.Describe(p, kernel);
  DescribeQueryRows(context, outputs, context.TileMods(false), kernel);
  const auto [tiles, map] = DescribeTiles(context, shape.tile, kernel);
  kernel.Launch({tiles}, shape.threads(), shape.SharedBytes(p), map.has_value());
}

void LaunchDecode(const Context& context, const Outputs& outputs) {
  constexpr int kRunKeys = 16;
  constexpr int kLeastKeysInASplit = 128;
  constexpr int kSummaryBytes = 12;
  const Problem& p = context.problem;
  PlanBuilder& plan = context.plan;
  plan.Setting("path", "decode");
  plan.Setting("path_reason", FewQueries());

  const std::optional<BlockLists> lists = context.masking.ListsForDecoding();
  // Heads can share a fragment only if they share their lists.
  const SymInt packed_heads =
      Select(lists ? lists->extent.heads == 1 : true, p.heads_per_key_head(), 1);
  const SymInt fragments = CeilDiv(p.queries * packed_heads, 16);
  const SymInt all_fragments = p.batch * (p.heads / packed_heads) * fragments;
  const int stages =
      plan.Choose("stages", {TilesBytes(p, 16, 3 * kRunKeys) <= 32 << 10 ? 3 : 2, 2, 3, 4});
  const int shared_bytes = TilesBytes(p, 16, stages * kRunKeys) + SeenKeysBytes(p, kRunKeys);
  // This many blocks fit on one multiprocessor. The driver keeps 1 KiB of shared memory for each.
  const int resident =
      std::clamp((SharedMemoryLimit(plan.target()) + 1024) / (shared_bytes + 1024), 1, 12);
  const int blocks_per_sm =
      plan.Choose("blocks_per_sm", {resident, (resident + 1) / 2, 2 * resident});
  const SymInt splits =
      Max(Min(plan.SmCount() * blocks_per_sm / all_fragments, p.keys / kLeastKeysInASplit), 1);
  const SymInt rows = Product(p.RowSizes());
  const v1::Address summaries = plan.Workspace(rows * splits * kSummaryBytes);
  const v1::Address sums = plan.Workspace(rows * splits * RoundUp(p.value_dim, 16) * 4);
  const auto describe_parts = [&](Kernel& kernel) {
    kernel.Include("attention/mainloop/softmax.cuh");
    kernel.params().Pointer("RowSummary*", "summaries", summaries);
    kernel.params().Pointer("float*", "sums", sums);
    kernel.params().Int32("heads", p.heads);
  };

  Kernel decode(plan, "attention_decode", "forward/decode.cuh");
  DescribeInputViews(p, decode);
  DescribeQueryRows(context, {}, {}, decode);
  describe_parts(decode);
  decode.Constant("kStages", stages);
  decode.Flag("kHasSpareRegisters", false);
  decode.Flag("kMasksAreStored", false);
  decode.Flag("kHasLists", lists.has_value());
  decode.Constant("kBlockQueries", lists ? lists->block.queries : 0);
  decode.Constant("kBlockKeys", lists ? lists->block.keys : 0);
  Describe(decode, lists);
  decode.params().Int32("key_blocks", lists ? CeilDiv(p.keys, lists->block.keys) : 0);
  decode.params().Uint32("packed_heads", packed_heads);
  decode.params().Uint32("fragments", fragments);
  decode.Launch({all_fragments, splits}, 32, shared_bytes, lists && !context.masking.has_lists());

  Kernel combine(plan, "attention_combine", "forward/combine.cuh");
  context.DescribeProblem(combine);
  describe_parts(combine);
  combine.View("out", outputs.out, p.value_dim);
  outputs.Describe(combine);
  combine.params().Int32("splits", splits);
  combine.Launch({rows}, 256, 0, true);
}

}  // namespace

absl::Status PlanForward(const Context& context) {
  const Problem& p = context.problem;
  KCD_ASSIGN_OR_RETURN(const Outputs outputs, DeclareOutputs(context));
  // The decoding kernel's rows are not consecutive queries, which dropout's draws need.
  if (!context.request.batch_invariant() && !p.dropout &&
      (p.queries <= kMostQueriesToDecode).Decide(FewQueries())) {
    LaunchDecode(context, outputs);
  } else if (context.ChooseHopper({&p.query, &p.key, &p.value, &outputs.out})) {
    LaunchHopper(context, outputs);
  } else {
    LaunchPortable(context, outputs);
  }
  return absl::OkStatus();
}

}  // namespace kcd::attention
