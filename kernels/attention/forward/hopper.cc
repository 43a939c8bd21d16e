#include "kernels/attention/forward/hopper.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/attention/common/splits.h"
#include "kernels/attention/forward/parts.h"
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
  // Whether a tile's warps take their queries from all the heads that share a head of keys.
  bool packs_heads = false;
  bool has_table = false;

  int tile_queries() const { return splits_values ? 64 : 64 * consumer_groups; }
  int sharers() const { return splits_values ? consumer_groups : 1; }
  int OwnColumns(const Problem& p) const {
    return splits_values ? RoundUp(p.value_dim, 64 * sharers()) / sharers()
                         : RoundUp(p.value_dim, 16);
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
           TileBytes(64 * consumer_groups, out_columns, p.dtype) +
           (has_table ? TileBytes(stages * tile_queries(), tile_keys, p.dtype) : 0) + kBarrierBytes;
  }
};

// Of `sizes`, the one whose tiles cover `length` soonest, where each tile costs `cost(size)`.
int Quickest(SymInt length, std::span<const int> sizes, int (*cost)(int size)) {
  SymInt best = sizes[0];
  SymInt least = CeilDiv(length, sizes[0]) * cost(sizes[0]);
  for (const int size : sizes.subspan(1)) {
    const SymInt time = CeilDiv(length, size) * cost(size);
    best = Select(time < least, size, best);
    least = Min(time, least);
  }
  return static_cast<int>(best.Specialise());
}

// The keys of a tile, where registers allow 128.
int TileKeys(const Context& context) {
  // Longer rows would gain little, and each size is a kernel to compile.
  constexpr int kMostKeysToFit = 384;
  const Problem& p = context.problem;
  // Masks are worked out in runs that only a power of two fits.
  if (p.sequences || context.request.batch_invariant() || context.masking.MasksAnything())
    return 128;
  return Quickest(Select(p.keys <= kMostKeysToFit, p.keys, 0), std::array{128, 112, 96, 64},
                  [](int keys) { return keys + 24; });
}

bool MayPackHeads(const Context& context) {
  // The map then has one line, in which there is also room for a warp with no queries.
  constexpr int kMostQueries = 112;
  const Problem& p = context.problem;
  return !p.sequences &&
         (p.queries <= kMostQueries && p.heads_per_key_head() > 1 &&
          context.masking.IsSameForAllHeads())
             .Decide(
                 "there are at most 112 queries, in heads that share their keys and their mask");
}

HopperShape ChooseHopperShape(const Context& context, bool has_table) {
  const Problem& p = context.problem;
  PlanBuilder& plan = context.plan;
  if (p.has_wide_heads()) {
    return {.tile_keys = 32, .query_stages = 1, .out_columns = 64, .splits_values = true};
  }
  HopperShape shape = {.packs_heads = !has_table && MayPackHeads(context), .has_table = has_table};
  const int widest = std::max(p.head_dim, p.value_dim);
  if (p.value_dim <= 64) shape.out_columns = 64;
  // A small head dim leaves the tensor cores waiting for the softmax, which a third warpgroup
  // hides. That warpgroup costs registers, and a tile of 192 queries would straddle the caller's
  // blocks. Its producer has too few registers for sequences, or for split keys.
  const bool third = widest <= 64 && context.TileModsAreLight() && !p.dropout &&
                     !context.masking.has_lists() && !p.sequences && !shape.packs_heads;
  if (third) {
    const SymBool fills = p.batch * p.heads * CeilDiv(p.queries, 192) >= kUsualSmCount;
    shape.consumer_groups = Quickest(Select(fills, p.queries, 0), std::array{128, 192},
                                     [](int queries) { return queries + 48; }) /
                            64;
  }
  if (!shape.packs_heads) {
    shape.consumer_groups = plan.Choose("tile_queries", {shape.tile_queries(), 128, 192}) / 64;
  }
  const bool has_room =
      TileBytes(256, p.head_dim, p.dtype) + TileBytes(256, p.value_dim, p.dtype) <= 160 << 10;
  const bool wide = has_room && shape.HasRegistersFor(p, 128) && p.head_dim <= 192 &&
                    (!has_table || widest <= 64);
  const int keys = wide ? TileKeys(context) : 64;
  shape.tile_keys = plan.Choose("tile_keys", {keys, wide ? 128 : 64, 64});
  if (!shape.HasRegistersFor(p, shape.tile_keys)) {
    plan.RefuseConfiguration("the tile does not fit the registers");
  }
  shape.stages = plan.Choose("stages", {2, 3, 4});
  shape.holds_queries = shape.consumer_groups == 2 && widest <= (p.dropout ? 64 : 128) &&
                        !context.mods.has_score_mod() && context.TileModsAreLight();
  const auto fits = [&] { return shape.SharedBytes(p) <= SharedMemoryLimit(plan.target()); };
  if (!fits()) shape.query_stages = 1;
  if (!fits()) shape.out_columns = 64;
  return shape;
}

// How the tiles of queries are shared out.
struct Sharing {
  WorkOrder order;
  // If set, so many blocks share each tile's keys.
  std::optional<SymInt> splits;
};

Sharing ShareTiles(const Context& context, const HopperShape& shape) {
  const Problem& p = context.problem;
  const TileSize tile = {shape.tile_queries(), shape.tile_keys};
  if (p.sequences) return {PlainOrder(context, tile)};
  const SymInt packed = shape.packs_heads ? p.heads_per_key_head() : 1;
  const SymInt heads = p.heads / packed;
  const SymInt tiles_per_head = CeilDiv(CeilDiv(p.queries, 16) * packed, tile.queries / 16);
  std::optional<SymInt> splits;
  if (shape.consumer_groups == 2 && !shape.splits_values && !context.request.batch_invariant()) {
    splits = ChooseSplits(
        {.tiles = p.batch * heads * tiles_per_head,
         .steps = CeilDiv(p.keys, tile.keys),
         .slots = kUsualSmCount,
         .is_uneven = SymBool(context.masking.MasksAnything()) && 2 * p.queries > p.keys,
         .parts_in_step = tile.keys / 4});
    if (!(*splits > 1).Decide("there are few tiles of queries, and many keys")) splits.reset();
  }
  return {OrderOfQueryTiles(context, tiles_per_head, packed, splits.value_or(1)), splits};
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
  Mods::Use mods = context.TileMods(true);
  // A table's tiles narrow those of the keys, and the batch decides whether they pay.
  if (std::max(p.head_dim, p.value_dim) <= 192 && !context.request.batch_invariant()) {
    mods.table = context.mods.TableForTiles(p);
  }
  const HopperShape shape = ChooseHopperShape(context, mods.table.has_value());
  mods.table_queries = shape.tile_queries();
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
  kernel.Boxes("query", p.has_float8_queries() ? InPairs(p.query) : p.query,
               shape.packs_heads ? 16 : tile.queries, ragged);
  kernel.Boxes("key", key, box_keys, ragged);
  kernel.Boxes("value", value, box_keys, ragged);
  kernel.Type("KeyElement", p.query.dtype);
  kernel.Boxes("out", outputs.out, 16, ragged);
  DescribeQueryRows(context, outputs, mods, kernel);
  const auto [order, splits] = ShareTiles(context, shape);
  const auto [tiles, map, may_start_early] = DescribeTiles(context, tile, order, kernel);
  const SymInt rows = Product(p.RowSizes());
  std::optional<PartialResults> partial;
  if (splits) {
    context.plan.Setting("keys", "split among blocks");
    partial.emplace(context, rows * *splits, *splits).Describe(kernel);
  } else {
    kernel.Constant("kFragmentRows", 16);
  }
  if (shape.packs_heads) context.plan.Setting("heads", "packed into tiles");
  kernel.Flag("kSplitsKeys", splits.has_value());
  kernel.Flag("kPacksHeads", shape.packs_heads);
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
  if (partial) partial->LaunchCombine(outputs, rows);
  return map;
}

}  // namespace kcd::attention
