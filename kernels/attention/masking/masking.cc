#include "kernels/attention/masking/masking.h"

#include <array>

#include "kernels/attention/common/sequences.h"

namespace kcd::attention {
namespace {

constexpr std::string_view kField = "attention.block_mask";

absl::Status RequireLengths(const v1::BlockMask& request, const Extent& extent, PlanBuilder& plan) {
  if (request.lengths().empty()) return absl::OkStatus();
  if (request.lengths_size() != 2) {
    return InvalidArgument("{}.lengths has {} numbers; give [queries, keys]", kField,
                           request.lengths_size());
  }
  return plan.Require(extent.queries == request.lengths(0) && extent.keys == request.lengths(1),
                      "the block mask was built for {} queries and {} keys, but there are {} and "
                      "{}; build one for these lengths",
                      {request.lengths(0), request.lengths(1), extent.queries, extent.keys});
}

// Declares one list, whose names start with `prefix`. The first sets the batch and heads of
// `lists`.
absl::StatusOr<BlockList> ReadList(const std::string& prefix, const Extent& extent,
                                   BlockLists& lists, const Operands& operands, PlanBuilder& plan) {
  const SymInt rows = CeilDiv(extent.queries, lists.block.queries);
  // A list that the request leaves out takes its example from one that it describes.
  std::array<SymInt, 4> sizes = {1, 1, rows, CeilDiv(extent.keys, lists.block.keys)};
  for (const char* name :
       {"kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"}) {
    const TensorSpec* described = operands.FindTensor(name);
    if (described != nullptr && described->shape.size() >= 2) {
      sizes[kBatch] = described->shape[kBatch];
      sizes[kHead] = described->shape[kHead];
    }
  }
  KCD_ASSIGN_OR_RETURN(const PlanTensor counts,
                       OptionalInput(prefix + "kv_num_blocks", DType::kInt32,
                                     std::span(sizes).first(3), operands, plan));
  KCD_ASSIGN_OR_RETURN(const PlanTensor indices,
                       OptionalInput(prefix + "kv_indices", DType::kInt32, sizes, operands, plan));
  if (prefix.empty()) {
    lists.extent.batch = counts.sizes[kBatch];
    lists.extent.heads = counts.sizes[kHead];
  }
  const SymInt batch = lists.extent.batch;
  const SymInt heads = lists.extent.heads;
  KCD_RETURN_IF_ERROR(plan.Require(
      (batch == 1 || batch == extent.batch) && (heads == 1 || heads == extent.heads),
      "the block mask is for a batch of {} with {} heads, but `query` has {} and {}; each must be "
      "the same, or 1",
      {batch, heads, extent.batch, extent.heads}));
  for (const PlanTensor* tensor : {&counts, &indices}) {
    const std::vector<SymInt>& actual = tensor->sizes;
    KCD_RETURN_IF_ERROR(plan.Require(
        actual[2] == rows,
        fmt::format(
            "`{}` has {{}} rows of blocks, as for {{}} queries, but there are {{}} queries; "
            "build a block mask for this length",
            tensor->name),
        {actual[2], actual[2] * lists.block.queries, extent.queries}));
    KCD_RETURN_IF_ERROR(plan.Require(
        actual[kBatch] == batch && actual[kHead] == heads,
        fmt::format("`{}` is [{{}}, {{}}, ...] but `kv_num_blocks` is [{{}}, {{}}, ...]; pass the "
                    "lists of one block mask",
                    tensor->name),
        {actual[kBatch], actual[kHead], batch, heads}));
  }
  // Decoding counts a row's runs of 16 keys in an int.
  KCD_RETURN_IF_ERROR(plan.Require(
      indices.sizes[3] <= kMaxLength / (lists.block.keys / 16),
      fmt::format("`{}` has rows of {{}} blocks, far more than any length has", indices.name),
      {indices.sizes[3]}));
  return BlockList::Of(counts, indices, plan);
}

BlockList ListInWorkspace(const TileMap& map, PlanBuilder& plan) {
  const SymInt capacity = map.tiles_per_line();
  const SymInt batch_stride = Select(map.extent.batch == 1, 0, map.extent.heads);
  const SymInt head_stride = (map.extent.heads != 1).AsInt();
  return {plan.Workspace(map.all_lines() * 4),
          {batch_stride, head_stride, 0},
          plan.Workspace(map.all_lines() * capacity * 4),
          {batch_stride * capacity, head_stride * capacity, 0, 1},
          capacity};
}

}  // namespace

absl::StatusOr<Masking> Masking::Read(const v1::Attention& request, const Extent& extent,
                                      const Mods& mods, const Operands& operands,
                                      PlanBuilder& plan) {
  Masking masking(extent, mods, plan);
  if (!request.has_block_mask()) return masking;
  const v1::BlockMask& mask = request.block_mask();
  BlockLists lists = {extent};
  KCD_ASSIGN_OR_RETURN(lists.block, ReadBlockSize(kField, mask.block_size()));
  KCD_RETURN_IF_ERROR(RequireLengths(mask, extent, plan));
  KCD_ASSIGN_OR_RETURN(lists.partial, ReadList("", extent, lists, operands, plan));
  if (!mask.no_full_lists()) {
    KCD_ASSIGN_OR_RETURN(lists.full, ReadList("full_", extent, lists, operands, plan));
  }
  lists.fault_code = plan.AddFault(
      "a block list held a count or an index that is out of range; was the block mask built for "
      "these lengths and this block size?");
  masking.lists_ = lists;
  return masking;
}

std::optional<TileMap> Masking::Map(TileSize tile, bool by_key) {
  if (!MasksAnything()) return std::nullopt;
  if (!first_map_)
    first_map_ = lists_ ? MapLists(*lists_, plan_) : MapMask(mods_, extent_, tile, plan_);
  return Remap(*first_map_, tile, by_key, plan_);
}

bool Masking::StoresMasks() const {
  // With sequences, the room would follow the longest that each may be.
  if (!mods_.has_mask() || mods_.MaskIsBand() || extent_.sequences) return false;
  const Extent distinct = DistinctMasks(mods_, extent_, lists_);
  if (mods_.MaskIsLight()) {
    // Storing gains it nothing but a kernel that is compiled already, so it must cost little.
    // In the backward pass it costs up to a twentieth.
    if (mods_.IsBackward()) return false;
    constexpr int64_t kManyScores = int64_t{1} << 29;
    constexpr int kManySharers = 16;
    const SymInt heads = extent_.batch * extent_.heads;
    const SymBool is_large =
        heads * extent_.queries >= CeilDiv(kManyScores, Max(extent_.keys, 1)) &&
        heads >= kManySharers * distinct.batch * distinct.heads;
    if (!is_large.Decide("there are 2^29 scores or more, and 16 heads share each mask"))
      return false;
  }
  // Any tile may be partial, so stored masks need a bit for every position. The room is capped so
  // that memory stays linear in the length.
  constexpr int64_t kLeastRoom = 64 << 20;
  constexpr int64_t kRoomPerQuery = 256;
  // No tile has more queries, or more keys, than this.
  constexpr int kPadding = 192;
  const SymInt room =
      Max(extent_.batch * extent_.heads * extent_.queries * kRoomPerQuery, kLeastRoom);
  return (distinct.batch * distinct.heads * (extent_.queries + kPadding) <=
          room * 8 / (extent_.keys + kPadding))
      .Decide("the distinct masks, as bits, fit in 64 MiB or 256 bytes for each query");
}

void Masking::DescribeBlocks(Kernel& kernel, TileSize tile, bool reads_lists) const {
  const bool listed = lists_ && reads_lists;
  // Where a tile lies within one block, the map says all that the lists do.
  const bool spans =
      listed && (lists_->block.queries % tile.queries != 0 || lists_->block.keys % tile.keys != 0);
  // A band has no faults, so its kernels with lists also serve without.
  kernel.Flag("kHasLists", listed || mods_.MaskIsBand());
  kernel.Flag("kMasksAreStored", !reads_lists);
  kernel.Constant("kBlockQueries", spans ? lists_->block.queries : 0);
  kernel.Constant("kBlockKeys", spans ? lists_->block.keys : 0);
  if (spans) Describe(kernel, "blocks", first_map_);
}

void Masking::DescribeMasks(Kernel& kernel, const std::optional<TileMap>& map,
                            bool report_faults) const {
  const bool stores = map && StoresMasks();
  DescribeBlocks(kernel, map ? map->tile : TileSize{}, !stores);
  if (!stores) return;

  const Extent distinct = DistinctMasks(mods_, extent_, lists_);
  const int rows = map->by_key ? map->tile.keys : map->tile.queries;
  const int columns = map->by_key ? map->tile.queries : map->tile.keys;
  const SymInt row_stride = map->tiles_per_line() * (16 * columns / 8);
  const SymInt plane = map->lines() * (rows / 16) * row_stride;
  ParameterStruct masks(plan_, "StoredMasks");
  masks.Pointer("char*", "bytes", plan_.Workspace(distinct.batch * distinct.heads * plane));
  masks.Array("long long", "strides", 8,
              std::array{Select(distinct.batch == 1, 0, plane * distinct.heads),
                         Select(distinct.heads == 1, 0, plane), row_stride});
  kernel.params().Struct("masks", masks);

  Kernel store(plan_, "store_masks", "masking/store_masks.cuh");
  store.Flag("kByKey", map->by_key);
  store.Flag("kReportsFaults", report_faults && lists_);
  store.Constant("kColumns", columns);
  mods_.WriteMask(store);
  DescribeSequences(extent_, store);
  Describe(store, "map", map);
  DescribeBlocks(store, map->tile, true);
  ParameterStruct& params = store.params();
  params.Struct("masks", masks);
  params.Int32("queries", extent_.queries);
  params.Int32("keys", extent_.keys);
  params.Int32("heads", distinct.heads);
  params.Int32("lines", map->lines());
  const SymInt all_lines = distinct.batch * distinct.heads * map->lines();
  store.Launch({all_lines, Min(Max(plan_.SmCount() * 8 / all_lines, 1), 8)}, rows / 16 * 32, 0,
               true);
}

void Masking::DescribeRemappedMasks(Kernel& kernel, TileSize tile) const {
  DescribeRemapping(kernel, first_map_, tile);
  DescribeBlocks(kernel, tile, true);
}

std::optional<BlockLists> Masking::ListsForDecoding() {
  if (lists_ || !mods_.has_mask()) return lists_;
  const TileMap map = MapMask(mods_, extent_, {16, 128}, plan_);
  BlockLists lists = {map.extent, map.tile, ListInWorkspace(map, plan_),
                      ListInWorkspace(map, plan_)};
  WriteLists(map, lists, plan_);
  return lists;
}

}  // namespace kcd::attention
