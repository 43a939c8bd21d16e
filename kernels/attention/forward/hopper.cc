#include "kernels/attention/forward/hopper.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/attention/forward/tiling.h"

namespace kcd::attention {
namespace {

struct HopperShape {
  int consumer_groups = 2;
  int tile_keys = 128;
  int stages = 2;
  int query_stages = 2;
  int out_columns = 128;
  // Whether Q stays in registers, which spares Q K' a third of its reads of shared memory.
  bool holds_queries = false;
  // Whether the warpgroups share 64 queries, and each keeps a part of the output's columns.
  bool splits_values = false;

  int tile_queries() const { return splits_values ? 64 : 64 * consumer_groups; }
  int sharers() const { return splits_values ? consumer_groups : 1; }
  int OwnColumns(const Problem& p) const {
    return RoundUp(p.value_dim, 64 * sharers()) / sharers();
  }

  // Whether a thread can hold its output, its scores and their packed weights.
  bool HasRegistersFor(const Problem& p, int keys) const {
    return OwnColumns(p) / 2 + keys / 2 + keys / 4 <= (consumer_groups == 2 ? 176 : 128);
  }

  int SharedBytes(const Problem& p) const {
    constexpr int kBarrierBytes = 1024;
    const int key_columns = p.head_dim * SizeOf(p.query.dtype) / 2;
    return TileBytes(query_stages * tile_queries() + stages * tile_keys, key_columns, p.dtype) +
           TileBytes(stages * tile_keys, sharers() * OwnColumns(p), p.dtype) +
           TileBytes(64 * consumer_groups, out_columns, p.dtype) + kBarrierBytes;
  }
};

HopperShape ChooseHopperShape(const Context& context) {
  const Problem& p = context.problem;
  PlanBuilder& plan = context.plan;
  HopperShape shape;
  if (p.has_wide_heads()) {
    return {.tile_keys = 32, .query_stages = 1, .out_columns = 64, .splits_values = true};
  }
  if (p.value_dim <= 64) shape.out_columns = 64;
  // A small head dim leaves the tensor cores waiting for the softmax, which a third warpgroup
  // hides. That warpgroup costs registers, and a tile of 192 queries would straddle the caller's
  // blocks. Its producer has too few registers for sequences.
  const bool third = std::max(p.head_dim, p.value_dim) <= 64 && context.TileModsAreLight() &&
                     !p.dropout && !context.masking.has_lists() && !p.sequences;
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

// Adds the launch of widen.cuh, and gives its result.
PlanTensor Widen(const PlanTensor& tensor, int columns, DType dtype, PlanBuilder& plan) {
  constexpr int kRows = 64;
  PlanTensor wide = {.name = tensor.name,
                     .dtype = dtype,
                     .sizes = tensor.sizes,
                     .strides = DenseStrides(tensor.sizes, std::array{0, 1, 2, 3}),
                     .example_alignment = 16,
                     .in_workspace = true,
                     .byte_offset = plan.ReserveWorkspace(Product(tensor.sizes) * SizeOf(dtype))};
  const SymInt tiles = CeilDiv(tensor.sizes[kPosition], kRows);
  Kernel kernel(plan, "widen_float8", "forward/widen.cuh");
  kernel.View("from", tensor, columns, dtype);
  kernel.View("to", wide, columns);
  kernel.Constant("kColumns", columns);
  kernel.Constant("kRows", kRows);
  kernel.params().Int32("rows", tensor.sizes[kPosition]);
  kernel.params().Uint32("tiles", tiles);
  kernel.params().Uint32("heads", tensor.sizes[kHead]);
  kernel.Launch({tensor.sizes[kBatch] * tensor.sizes[kHead] * tiles}, 256);
  return wide;
}

}  // namespace

std::string HopperObstacle(const Context& context, const Outputs& outputs) {
  const Problem& p = context.problem;
  const Sequences* s = p.sequences.get();
  if (p.has_float8_keys() && s != nullptr && (s->key.lengths || s->key_entries || s->page_table)) {
    return "a 16-bit copy of a float8 cache would cost as much as its unused room";
  }
  std::string obstacle = context.HopperObstacle({&p.query, &p.key, &p.value, &outputs.out});
  // A Step (hopper_producer.cuh) has fewer bits for the first key of a narrow tile.
  constexpr const char* kFewKeys = "there are at most 2^29 keys";
  const SymInt keys = p.sequences ? p.sequences->key.rows : p.keys;
  if (!obstacle.empty() || !p.has_wide_heads() || (keys <= 1 << 29).Decide(kFewKeys))
    return obstacle;
  return "there are over 2^29 keys, with a head dim past 256";
}

std::optional<TileMap> LaunchHopper(const Context& context, const Outputs& outputs) {
  const Problem& p = context.problem;
  const HopperShape shape = ChooseHopperShape(context);
  const TileSize tile = {shape.tile_queries(), shape.tile_keys};
  context.RecordTile(tile);
  PlanTensor key = p.key, value = p.value;
  if (p.has_float8_keys()) {
    key = p.has_float8_queries() ? InPairs(key) : Widen(key, p.head_dim, p.dtype, context.plan);
    value = Widen(value, p.value_dim, p.dtype, context.plan);
  }
  LaunchIndex(context, outputs, tile);
  const bool ragged = p.sequences != nullptr;
  // No box of keys crosses from one page to another.
  const int box_keys = std::gcd(tile.keys, ragged ? p.sequences->page_keys : 0);
  Kernel kernel(context.plan, "attention_forward", "forward/hopper.cuh");
  kernel.Boxes("query", p.has_float8_queries() ? InPairs(p.query) : p.query, tile.queries, ragged);
  kernel.Boxes("key", key, box_keys, ragged);
  kernel.Boxes("value", value, box_keys, ragged);
  kernel.Type("KeyElement", p.query.dtype);
  kernel.Boxes("out", outputs.out, 16, ragged);
  DescribeQueryRows(context, outputs, context.TileMods(true), kernel);
  const auto [tiles, map, may_start_early] = DescribeTiles(context, tile, kernel);
  std::optional<v1::Address> counter = map ? std::optional(map->counter) : std::nullopt;
  if (ragged) counter = context.index->counter();
  kernel.params().Pointer("unsigned*", "work_counter", counter);
  kernel.Constant("kTileKeys", tile.keys);
  kernel.Constant("kBoxKeys", box_keys);
  kernel.Constant("kConsumerGroups", shape.consumer_groups);
  kernel.Constant("kStages", shape.stages);
  kernel.Constant("kQueryStages", shape.query_stages);
  kernel.Constant("kOwnColumns", shape.OwnColumns(p));
  kernel.Constant("kOutColumns", shape.out_columns);
  kernel.Flag("kSplitsValues", shape.splits_values);
  kernel.Flag("kHasSpareRegisters", shape.consumer_groups == 2 && p.value_dim <= 128);
  kernel.Flag("kHoldsQueries", shape.holds_queries);
  kernel.Constant("kConsumerRegisters", shape.consumer_groups == 2 ? 232 : 160);
  kernel.Constant("kProducerRegisters", shape.consumer_groups == 2 ? 40 : 32);
  kernel.Launch({Min(tiles, context.plan.SmCount())}, (shape.consumer_groups + 1) * 128,
                shape.SharedBytes(p), may_start_early);
  return map;
}

}  // namespace kcd::attention
