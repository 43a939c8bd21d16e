// How one attention request's kernels learn what to skip: from the caller's block lists, from the
// mask mod, or not at all.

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

  // Adds the launches that make the map. There is none if nothing is masked.
  std::optional<TileMap> Map(TileSize tile, bool by_key);

  // Whether partial tiles' masks are worked out beforehand (store_masks.cuh), so that the kernels
  // that go through tiles have no mask mod.
  bool StoresMasks() const;

  // What find_mask.cuh needs in a kernel that goes through `map`. Adds any launch that stores
  // the masks.
  void DescribeMasks(Kernel& kernel, const std::optional<TileMap>& map, bool report_faults) const;

  // The same, with no launch, for a kernel that reads an earlier Map in tiles of its own and has
  // the mask mod.
  void DescribeRemappedMasks(Kernel& kernel, TileSize tile) const;

  // For at most 16 queries. Adds any launches that make the lists, of which there are none if
  // nothing is masked.
  std::optional<BlockLists> ListsForDecoding();

 private:
  Masking(const Extent& extent, const Mods& mods, PlanBuilder& plan)
      : extent_(extent), mods_(mods), plan_(plan) {}

  void DescribeBlocks(Kernel& kernel, TileSize tile, bool reads_lists) const;

  Extent extent_;
  const Mods& mods_;
  PlanBuilder& plan_;
  std::optional<BlockLists> lists_;
  // The one made from the lists or the mod, from which any other is derived.
  std::optional<TileMap> first_map_;
};

}  // namespace kcd::attention
