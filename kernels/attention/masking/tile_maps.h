// The launches that make tile maps (tile_map.cuh) and block lists (block_lists.cuh).

#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "kernels/attention/common/kernel.h"
#include "kernels/attention/mods/mods.h"

namespace kcd::attention {

struct TileSize {
  int queries;
  int keys;

  bool operator==(const TileSize&) const = default;
};

// Checks a request's `block_size`.
absl::StatusOr<TileSize> ReadBlockSize(std::string_view field,
                                       const google::protobuf::RepeatedField<uint32_t>& sizes);

// A map in the workspace.
struct TileMap {
  // Its batch or heads is 1 where all share the map.
  Extent extent;
  TileSize tile;
  bool by_key = false;
  v1::Address address;
  // An int that is 0 once the map is made, for the kernel that reads it to count with.
  v1::Address counter;

  SymInt lines() const;
  SymInt tiles_per_line() const;
  SymInt words() const { return Max(CeilDiv(tiles_per_line(), 32), 1); }
  SymInt all_lines() const { return extent.batch * extent.heads * lines(); }
};

struct BlockList {
  v1::Address counts;
  std::vector<SymInt> count_strides;
  v1::Address indices;
  std::vector<SymInt> index_strides;
  SymInt capacity;

  // Dimensions of size 1 broadcast.
  static BlockList Of(const PlanTensor& counts, const PlanTensor& indices, PlanBuilder& plan);
};

struct BlockLists {
  // As a TileMap's.
  Extent extent;
  TileSize block;
  BlockList partial;
  std::optional<BlockList> full;
  // What reports an entry that is out of range, or 0 for lists that kcd made.
  uint32_t fault_code = 0;
};

// These add members to the kernel's Params, which are null or empty where there is nothing to
// describe: a TileMap; the `remapping` of one by query; or `partial_list`, `full_list` and
// `fault_code`.
void Describe(Kernel& kernel, std::string_view name, const std::optional<TileMap>& map);
void DescribeRemapping(Kernel& kernel, const std::optional<TileMap>& source, TileSize tile);
void Describe(Kernel& kernel, const std::optional<BlockLists>& lists);

// `extent`, with a batch or heads of 1 where all of them have the same mask.
Extent DistinctMasks(const Mods& mods, Extent extent, const std::optional<BlockLists>& lists);

// Each of these adds one launch.

TileMap MapMask(const Mods& mods, const Extent& extent, TileSize tile, PlanBuilder& plan);
TileMap MapLists(const BlockLists& lists, PlanBuilder& plan);
// `source` must be a map by query.
TileMap Remap(const TileMap& source, TileSize tile, bool by_key, PlanBuilder& plan);
// `lists` must have a full list, and its blocks must be the map's tiles.
void WriteLists(const TileMap& map, const BlockLists& lists, PlanBuilder& plan);

}  // namespace kcd::attention
