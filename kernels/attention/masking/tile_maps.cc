#include "kernels/attention/masking/tile_maps.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "kernels/attention/common/sequences.h"

namespace kcd::attention {
namespace {

constexpr int kWordBytes = 8;
// The number of warps in a block, for the kernels in which each warp works alone.
constexpr int kWarps = 4;

TileMap NewMap(const Extent& extent, TileSize tile, bool by_key, PlanBuilder& plan) {
  TileMap map = {extent, tile, by_key};
  map.address = plan.Workspace(map.all_lines() * map.words() * kWordBytes);
  return map;
}

// Gives the kernel that writes `map` its address and sizes.
void DescribeAsOutput(Kernel& kernel, const TileMap& map) {
  kernel.Include("attention/masking/tile_map.cuh");
  ParameterStruct& params = kernel.params();
  params.Pointer("MapWord*", "map", map.address);
  params.Pointer("unsigned*", "work_counter", map.counter);
  params.Int32("heads", map.extent.heads);
  params.Int32("queries", map.extent.queries);
  params.Int32("keys", map.extent.keys);
  params.Int32("lines", map.lines());
  params.Int32("all_lines", map.all_lines());
  params.Int32("tiles_per_line", map.tiles_per_line());
  params.Int32("words", map.words());
}

ParameterStruct MapFields(const std::optional<TileMap>& map, PlanBuilder& plan) {
  std::array<SymInt, 3> strides;
  if (map) {
    const SymInt plane = map->lines() * map->words();
    strides = {Select(map->extent.batch == 1, 0, plane * map->extent.heads),
               Select(map->extent.heads == 1, 0, plane), map->words()};
  }
  ParameterStruct fields(plan, "TileMap");
  fields.Pointer("MapWord*", "words", map ? std::optional(map->address) : std::nullopt);
  fields.Array("long long", "strides", 8, strides);
  return fields;
}

void DescribeList(Kernel& kernel, std::string_view name, const std::optional<BlockList>& list) {
  ParameterStruct fields(kernel.plan(), "BlockList");
  fields.Pointer("int*", "counts", list ? std::optional(list->counts) : std::nullopt);
  fields.Array("long long", "count_strides", 8,
               list ? list->count_strides : std::vector<SymInt>(3));
  fields.Pointer("int*", "indices", list ? std::optional(list->indices) : std::nullopt);
  fields.Array("long long", "index_strides", 8,
               list ? list->index_strides : std::vector<SymInt>(4));
  fields.Int32("capacity", list ? list->capacity : 0);
  kernel.params().Struct(name, fields);
}

std::vector<SymInt> BroadcastStrides(const PlanTensor& tensor) {
  std::vector<SymInt> strides = tensor.strides;
  for (const Dim dim : {kBatch, kHead})
    strides[dim] = Select(tensor.sizes[dim] == 1, 0, strides[dim]);
  return strides;
}

}  // namespace

absl::StatusOr<TileSize> ReadBlockSize(std::string_view field,
                                       const google::protobuf::RepeatedField<uint32_t>& sizes) {
  if (sizes.empty()) return TileSize{128, 128};
  const auto allowed = [](uint32_t size) { return size >= 16 && size <= 8192 && size % 16 == 0; };
  if (sizes.size() > 2) {
    return InvalidArgument("{}.block_size has {} numbers; give [queries, keys], or one for both",
                           field, sizes.size());
  }
  if (!std::ranges::all_of(sizes, allowed)) {
    return InvalidArgument("{}.block_size is [{}]; use multiples of 16, from 16 to 8192", field,
                           fmt::join(sizes, ", "));
  }
  return TileSize{static_cast<int>(sizes[0]), static_cast<int>(sizes[sizes.size() - 1])};
}

SymInt TileMap::lines() const {
  return by_key ? CeilDiv(extent.keys, tile.keys) : CeilDiv(extent.queries, tile.queries);
}

SymInt TileMap::tiles_per_line() const {
  return by_key ? CeilDiv(extent.queries, tile.queries) : CeilDiv(extent.keys, tile.keys);
}

BlockList BlockList::Of(const PlanTensor& counts, const PlanTensor& indices, PlanBuilder& plan) {
  return {plan.AddressOf(counts), BroadcastStrides(counts), plan.AddressOf(indices),
          BroadcastStrides(indices), indices.sizes[3]};
}

void Describe(Kernel& kernel, std::string_view name, const std::optional<TileMap>& map) {
  kernel.Include("attention/masking/tile_map.cuh");
  kernel.params().Struct(name, MapFields(map, kernel.plan()));
}

void DescribeRemapping(Kernel& kernel, const std::optional<TileMap>& source, TileSize tile) {
  kernel.Include("attention/masking/remapping.cuh");
  ParameterStruct fields(kernel.plan(), "Remapping");
  fields.Struct("source", MapFields(source, kernel.plan()));
  fields.Int32("source_queries", source ? source->tile.queries : 0);
  fields.Int32("source_keys", source ? source->tile.keys : 0);
  fields.Int32("tile_queries", tile.queries);
  fields.Int32("tile_keys", tile.keys);
  fields.Int32("queries", source ? source->extent.queries : 0);
  fields.Int32("keys", source ? source->extent.keys : 0);
  kernel.params().Struct("remapping", fields);
}

void Describe(Kernel& kernel, const std::optional<BlockLists>& lists) {
  kernel.Include("attention/masking/block_lists.cuh");
  DescribeList(kernel, "partial_list", lists ? std::optional(lists->partial) : std::nullopt);
  DescribeList(kernel, "full_list", lists ? lists->full : std::nullopt);
  kernel.params().Int32("fault_code", lists ? lists->fault_code : 0);
}

Extent DistinctMasks(const Mods& mods, Extent extent, const std::optional<BlockLists>& lists) {
  if (!mods.MaskDependsOn(kB) && !extent.sequences) {
    extent.batch = Min(extent.batch, lists ? lists->extent.batch : 1);
  }
  if (!mods.MaskDependsOn(kH)) extent.heads = Min(extent.heads, lists ? lists->extent.heads : 1);
  return extent;
}

TileMap MapMask(const Mods& mods, const Extent& extent, TileSize tile, PlanBuilder& plan) {
  const Extent distinct = DistinctMasks(mods, extent, std::nullopt);
  TileMap map = NewMap(distinct, tile, false, plan);
  map.counter = plan.Workspace(4);

  // More lines in a block share more of its work on the keys, but leave fewer blocks.
  const SymInt lines_per_block =
      Min(Max(map.all_lines() * map.words() / (plan.SmCount() * 4), 1), 32);
  const SymInt line_groups = CeilDiv(map.lines(), lines_per_block);
  Kernel kernel(plan, "map_tiles", "masking/map_tiles.cuh");
  kernel.Constant("kTileQueries", tile.queries);
  kernel.Constant("kTileKeys", tile.keys);
  mods.WriteForMapping(kernel);
  DescribeSequences(extent, kernel);
  DescribeAsOutput(kernel, map);
  kernel.params().Int32("lines_per_block", lines_per_block);
  kernel.params().Int32("line_groups", line_groups);
  kernel.Launch({distinct.batch * distinct.heads * line_groups * map.words()}, 512, 0,
                extent.sequences != nullptr);
  return map;
}

TileMap MapLists(const BlockLists& lists, PlanBuilder& plan) {
  TileMap map = NewMap(lists.extent, lists.block, false, plan);
  map.counter = plan.Workspace(4);
  Kernel kernel(plan, "read_lists", "masking/read_lists.cuh");
  DescribeAsOutput(kernel, map);
  Describe(kernel, lists);
  kernel.params().Pointer("int*", "fault", plan.FaultWord());
  kernel.Launch({CeilDiv(map.all_lines(), kWarps)}, 32 * kWarps);
  return map;
}

TileMap Remap(const TileMap& source, TileSize tile, bool by_key, PlanBuilder& plan) {
  if (tile == source.tile && !by_key) return source;
  TileMap map = NewMap(source.extent, tile, by_key, plan);
  map.counter = source.counter;
  Kernel kernel(plan, "remap_tiles", "masking/remap_tiles.cuh");
  DescribeAsOutput(kernel, map);
  DescribeRemapping(kernel, source, tile);
  kernel.params().Int32("by_key", by_key ? 1 : 0);
  kernel.Launch({CeilDiv(map.all_lines() * map.words(), kWarps)}, 32 * kWarps, 0, true);
  return map;
}

void WriteLists(const TileMap& map, const BlockLists& lists, PlanBuilder& plan) {
  const SymInt whole_query_tiles = map.extent.queries / map.tile.queries;
  const SymInt whole_key_tiles = map.extent.keys / map.tile.keys;
  const SymInt all_lines = lists.extent.batch * lists.extent.heads * map.lines();
  Kernel kernel(plan, "write_lists", "masking/write_lists.cuh");
  Describe(kernel, "map", map);
  Describe(kernel, lists);
  ParameterStruct& params = kernel.params();
  params.Int32("heads", lists.extent.heads);
  params.Int32("lines", map.lines());
  params.Int32("all_lines", all_lines);
  params.Int32("whole_lines", map.by_key ? whole_key_tiles : whole_query_tiles);
  params.Int32("whole_tiles", map.by_key ? whole_query_tiles : whole_key_tiles);
  kernel.Launch({CeilDiv(all_lines, kWarps), 2}, 32 * kWarps, 0, true);
}

}  // namespace kcd::attention
