// How one attention request's kernels learn what to skip: from the caller's block lists, from the
// mask mod, or not at all.
//
// A band (mods/band.h) is a parameter of the kernels. A costly mask, such as one with a look-up or
// a division, is stored as a bit for each position, and so is any other in a large forward pass.
// Attention's main kernels then serve all such masks with one compile. The mod is evaluated in
// place instead if there are sequences, or if the bits would pass both 64 MiB and 256 bytes for
// each query.

#pragma once

#include <optional>

#include "kcd/v1/request.pb.h"
#include "kernels/attention/masking/tile_maps.h"

namespace kcd::attention {

class Masking {
 public:
  // Declares the caller's lists, if there are any. `mods` must be compiled, and outlive the result.
  static absl::StatusOr<Masking> Read(const v1::Attention& request, const Extent& extent,
                                      const Mods& mods, const Operands& operands,
                                      PlanBuilder& plan);

  bool has_lists() const { return lists_.has_value(); }
  bool MasksAnything() const { return lists_ || mods_.has_mask(); }
  SymBool IsSameForAllHeads() const { return DistinctMasks(mods_, extent_, lists_).heads == 1; }

  // Adds the launches that make a tile map. Returns nothing if nothing is masked.
  std::optional<TileMap> Map(TileSize tile, bool by_key);

  // Whether partial tiles' masks are worked out beforehand (store_masks.cuh), so that the kernels
  // that go through tiles have no mask mod.
  bool StoresMasks() const;

  // Gives a kernel that loops over `map` what find_mask.cuh needs. Adds the launch that stores the
  // masks, if they are stored.
  void DescribeMasks(Kernel& kernel, const std::optional<TileMap>& map, bool report_faults) const;

  // As DescribeMasks, for a kernel that reads an earlier Map in tiles of another size and evaluates
  // the mask mod itself. It adds no launch.
  void DescribeRemappedMasks(Kernel& kernel, TileSize tile) const;

  // The block lists for the decode kernel, which has at most 16 queries. Adds the launches that
  // make them, unless they are the caller's. Returns nothing if nothing is masked.
  std::optional<BlockLists> ListsForDecoding();

 private:
  Masking(const Extent& extent, const Mods& mods, PlanBuilder& plan)
      : extent_(extent), mods_(mods), plan_(plan) {}

  void DescribeBlocks(Kernel& kernel, TileSize tile, bool reads_lists) const;

  Extent extent_;
  const Mods& mods_;
  PlanBuilder& plan_;
  std::optional<BlockLists> lists_;
  // The map that was made from the lists or the mod. Any other map is derived from it.
  std::optional<TileMap> first_map_;
};

}  // namespace kcd::attention
