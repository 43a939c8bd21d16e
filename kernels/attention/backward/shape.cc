#include "kernels/attention/backward/shape.h"

namespace kcd::attention {
namespace {

int HopperBytes(const Shape& shape, DType dtype) {
  constexpr int kBarrierBytes = 512;
  const auto [queries, keys] = shape.tile;
  const int stages = shape.stages;
  return RoundUp(TileBytes(shape.key_stages * keys + stages * queries, shape.key_columns, dtype) +
                     TileBytes(keys + stages * queries, shape.value_columns, dtype) +
                     TileBytes(2 * keys, queries, dtype) +
                     TileBytes(shape.sums_apart ? 192 : 128, shape.staging_columns, dtype) +
                     (shape.table ? TileBytes(stages * queries, keys, dtype) : 0) +
                     stages * queries * (kTermsBytes + kShiftBytes) + kBarrierBytes,
                 1024);
}

// Whether a score needs no registers beyond its own.
bool IsPlain(const Context& context) {
  return !context.mods.has_score_mod() && !context.problem.dropout && context.TileModsAreLight();
}

// The columns of dK and dV, and the keys of a tile.
void ChooseColumns(const Context& context, Shape& shape) {
  const Problem& p = context.problem;
  shape.dim = shape.key_columns = RoundUp(p.head_dim, 16);
  shape.value_columns = RoundUp(p.value_dim, 16);
  const int columns = shape.key_columns + shape.value_columns;
  const int panels = (RoundUp(p.head_dim, 64) + RoundUp(p.value_dim, 64)) / 64;
  if (shape.key_columns <= 192 && panels <= 5 && columns <= (IsPlain(context) ? 320 : 256)) {
    shape.tile.keys = 128;
    shape.rounds_weights = columns > 256;
    return;
  }
  shape.tile.keys = 64;
  shape.key_columns = RoundUp(p.head_dim, 128);
  shape.value_columns = RoundUp(p.value_dim, 128);
}

// A consumer takes half of each pair of dQ's panels, and half of the one that is left.
void ChooseSumColumns(Shape& shape) {
  if (shape.sums_apart) {
    shape.sum_columns = shape.key_columns;
    return;
  }
  const int padded = RoundUp(shape.key_columns, shape.key_columns <= 32 ? 32 : 64);
  shape.more_columns = padded == 192 ? 32 : 0;
  shape.sum_columns = padded / 2 - shape.more_columns;
}

// Narrow heads leave registers for the forms that hide their short products' waits.
void ChooseOverlap(const Context& context, Shape& shape) {
  const Problem& p = context.problem;
  const auto choose = [&](const std::string& knob) {
    return context.plan.Choose(knob, {1, 0}) == 1;
  };
  const int widest = std::max(p.head_dim, p.value_dim);
  const bool is_light = context.TileModsAreLight() && !p.dropout;
  shape.sums_apart = widest <= (IsPlain(context) ? 80 : 64) && choose("sum_apart");
  shape.weighs_first = shape.rounds_weights ||
                       (widest <= 64 && !context.mods.has_gradients() && choose("weigh_first"));
  shape.holds_keys = widest <= (is_light ? 48 : 32) && choose("hold_keys");
}

}  // namespace

void Shape::Describe(Kernel& kernel) const {
  kernel.Constant("kTileQueries", tile.queries);
  kernel.Constant("kTileKeys", tile.keys);
  kernel.Constant("kSumColumns", sum_columns);
  kernel.Flag("kWeighsFirst", weighs_first);
  kernel.Flag("kRoundsWeights", rounds_weights);
  if (!hopper) return;
  kernel.Flag("kSumsApart", sums_apart);
  kernel.Constant("kMoreColumns", more_columns);
  kernel.Constant("kStages", stages);
  kernel.Constant("kKeyStages", key_stages);
  kernel.Constant("kStagingColumns", staging_columns);
  kernel.Flag("kStagesSums", stages_sums);
  kernel.Flag("kHoldsKeys", holds_keys);
}

Shape HopperShape(const Context& context) {
  const Problem& p = context.problem;
  PlanBuilder& plan = context.plan;
  const int widest = std::max(p.head_dim, p.value_dim);
  Shape shape = {.hopper = true, .tile = {64}};
  if (widest <= 128) shape.table = context.mods.TableForTiles(p);
  ChooseColumns(context, shape);
  ChooseOverlap(context, shape);
  shape.threads = shape.sums_apart ? 512 : 384;
  ChooseSumColumns(shape);
  shape.stages = plan.Choose("stages", {widest <= 64 ? 3 : 2, 2, 3});
  const auto fits = [&] { return HopperBytes(shape, p.dtype) <= SharedMemoryLimit(plan.target()); };
  if (!fits()) shape.key_stages = 1;
  if (!fits()) shape.staging_columns = 64;
  shape.stages_sums =
      2 * shape.sum_columns <= shape.staging_columns && plan.Choose("stage_sums", {1, 0}) == 1;
  shape.shared_bytes = HopperBytes(shape, p.dtype);
  return shape;
}

Shape PortableShape(const Context& context) {
  const Problem& p = context.problem;
  const bool single = p.dtype == DType::kFloat32;
  const int widest = std::max(p.head_dim, p.value_dim);
  const int sharers = widest > 256 ? 4 : widest > 128 ? 2 : 1;
  const int dim = RoundUp(widest, 16 * sharers);
  Shape shape = {.key_columns = dim, .value_columns = dim, .dim = dim};
  const auto take = [&](TileSize tile) {
    shape.tile = tile;
    shape.threads = tile.keys / 16 * sharers * 32;
    shape.shared_bytes =
        RoundUp(TileBytes(2 * tile.keys + 4 * tile.queries, dim, p.dtype) +
                    2 * tile.queries * kTermsBytes + TileBytes(tile.keys, tile.queries, p.dtype),
                single ? 16 : 1024);
    const bool fits_registers = shape.threads <= 256 && (!single || tile.queries <= 32);
    return fits_registers && shape.shared_bytes <= SharedMemoryLimit(context.plan.target());
  };
  for (const TileSize tile :
       {TileSize{64, 128}, {64, 64}, {32, 64}, {32, 32}, {16, 32}, {16, 16}}) {
    if (take(tile)) break;
  }
  const TileSize largest = shape.tile;
  const auto or_half = [&](const std::string& knob, int size) {
    return context.plan.Choose(knob, {size, std::max(size / 2, 16)});
  };
  take({or_half("tile_queries", largest.queries), or_half("tile_keys", largest.keys)});
  // dQ is cut into the widest pieces that leave no warp idle.
  for (shape.sum_columns = 64; shape.sum_columns > 16; shape.sum_columns -= 16) {
    const int pieces = shape.tile.queries / 16 * (shape.dim / shape.sum_columns);
    if (shape.dim % shape.sum_columns == 0 && pieces >= shape.threads / 32) break;
  }
  return shape;
}

}  // namespace kcd::attention
