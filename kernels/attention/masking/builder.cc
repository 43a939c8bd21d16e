#include "kernels/attention/masking/builder.h"

#include <algorithm>
#include <array>

#include "kernels/attention/masking/tile_maps.h"

namespace kcd::attention {
namespace {

constexpr std::array<std::string_view, 4> kSizeNames = {"batch", "heads", "query_length",
                                                        "key_length"};

bool IsListName(std::string_view name) {
  if (name.starts_with("full_")) name.remove_prefix(5);
  return name == "kv_num_blocks" || name == "kv_indices" || name == "q_num_blocks" ||
         name == "q_indices";
}

absl::StatusOr<Extent> ReadExtent(const v1::BuildBlockMask& request, PlanBuilder& plan) {
  if (request.shape_size() != 4) {
    return InvalidArgument(
        "build_block_mask.shape has {} numbers; give [batch, heads, queries, keys]",
        request.shape_size());
  }
  std::array<SymInt, 4> sizes;
  for (int dim = 0; dim < 4; ++dim) {
    const std::string name(kSizeNames.at(dim));
    sizes.at(dim) =
        plan.ValueOf(plan.Scalar({name, DType::kInt64, static_cast<double>(request.shape(dim))}),
                     request.shape(dim));
    KCD_RETURN_IF_ERROR(plan.Require(
        sizes.at(dim) >= 0 && sizes.at(dim) <= kMaxLength,
        fmt::format("the block mask's `{}` is {{}}; it must be from 0 to {}", name, kMaxLength),
        {sizes.at(dim)}));
  }
  Extent extent = {sizes[0], sizes[1], sizes[2], sizes[3]};
  KCD_RETURN_IF_ERROR(RequireWithinLimits(extent, plan));
  return extent;
}

absl::StatusOr<BlockList> ListOutput(const std::string& prefix, const Extent& extent,
                                     const TileMap& map, const Operands& operands,
                                     PlanBuilder& plan) {
  const std::array sizes = {extent.batch, extent.heads, map.lines(), map.tiles_per_line()};
  KCD_ASSIGN_OR_RETURN(const PlanTensor counts,
                       TypedOutput(prefix + "_num_blocks", DType::kInt32, std::span(sizes).first(3),
                                   operands, plan));
  KCD_ASSIGN_OR_RETURN(const PlanTensor indices,
                       TypedOutput(prefix + "_indices", DType::kInt32, sizes, operands, plan));
  return BlockList::Of(counts, indices, plan);
}

// The side of the largest tile that MapMask takes, among those that divide a block's.
int DividingTile(int block) {
  int tile = 256;
  while (block % tile != 0) tile -= 16;
  return tile;
}

}  // namespace

absl::Status PlanBlockMaskBuilder(const v1::CompileKernelRequest& request, const Operands& operands,
                                  PlanBuilder& plan) {
  const v1::BuildBlockMask& builder = request.build_block_mask();
  KCD_RETURN_IF_ERROR(CheckTarget(plan.target()));
  KCD_ASSIGN_OR_RETURN(const TileSize block,
                       ReadBlockSize("build_block_mask", builder.block_size()));
  KCD_ASSIGN_OR_RETURN(const Extent extent, ReadExtent(builder, plan));

  Operands captured = operands;
  std::erase_if(captured.tensors, [](const TensorSpec& tensor) { return IsListName(tensor.name); });
  KCD_RETURN_IF_ERROR(CheckNamesFree(captured, [](std::string_view name) {
    return IsListName(name) || std::ranges::count(kSizeNames, name) != 0;
  }));
  Mods mods(plan, {});
  KCD_RETURN_IF_ERROR(mods.Compile({}, {"build_block_mask.mask_mod", builder.mask_mod()}, captured,
                                   request.clamp_indices()));

  const TileMap by_query =
      MapMask(mods, extent, {DividingTile(block.queries), DividingTile(block.keys)}, plan);
  for (const bool by_key : {false, true}) {
    const TileMap map = Remap(by_query, block, by_key, plan);
    const std::string side = by_key ? "q" : "kv";
    BlockLists lists = {extent, block};
    KCD_ASSIGN_OR_RETURN(lists.partial, ListOutput(side, extent, map, operands, plan));
    KCD_ASSIGN_OR_RETURN(lists.full, ListOutput("full_" + side, extent, map, operands, plan));
    WriteLists(map, lists, plan);
  }
  plan.Setting("block", fmt::format("{} queries x {} keys", block.queries, block.keys));
  return absl::OkStatus();
}

}  // namespace kcd::attention
