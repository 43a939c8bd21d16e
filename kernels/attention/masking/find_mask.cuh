// The mask of a warp's fragment of one tile: worked out from the lists and the mod, or stored.
//
// Needs kMasksAreStored, and what fragment_mask.cuh does.

#pragma once

#include "kernels/attention/masking/pooled_mask.cuh"

namespace kcd {

// For a whole warp, whose fragment has 16 consecutive rows of one head. `row` is this lane's first.
// Columns from `end_column` on are masked, and so are rows past the last key. A lane may get the
// faults of other lanes' rows, but not of those past the last query. `partial` is the map's word on
// the tile.
template <bool kColumnsAreKeys, int kColumns, class Params>
FragmentMask WorkOutMask(const Params& params, const Captures& captures, int b, int h, int row,
                         int first_column, int end_column, bool partial) {
  constexpr bool kPools = MaskMod::kHasCostlyTerms && kColumns >= 32;
  const MaskMod::Head head = MaskMod::AtHead(captures, b, h);
  const int existing = end_column - first_column;
  FragmentMask mask;
  if constexpr (kColumnsAreKeys) {
    const MapWord blocks = ReadBlocks<true>(params, b, h, row & ~15, first_column, partial);
    const MaskMod::Row queries[2] = {MaskMod::AtRow(captures, head, row),
                                     MaskMod::AtRow(captures, head, row + 8)};
    const auto key = [&](int column) {
      return MaskMod::AtColumn(captures, head, first_column + column);
    };
    const auto mod = [&](const MaskMod::Row& query, const MaskMod::Column& key) {
      return MaskMod::At(captures, head, query, key);
    };
    if constexpr (kPools) {
      mask = PoolMask<kColumns>(blocks, params.queries - (row & ~15), existing, queries, key, mod);
      if (kHasLists) mask.faults[0] = __reduce_or_sync(kAllLanes, mask.faults[0] | mask.faults[1]);
    } else {
      mask = FragmentMask::Of<kColumns>(
          blocks, existing, [&](int r, int column) { return mod(queries[r], key(column)); });
    }
  } else {
    const MapWord blocks = ReadBlocks<false>(params, b, h, first_column, row & ~15, partial);
    const MaskMod::Column keys[2] = {MaskMod::AtColumn(captures, head, row),
                                     MaskMod::AtColumn(captures, head, row + 8)};
    const auto query = [&](int column) {
      return MaskMod::AtRow(captures, head, first_column + column);
    };
    const auto mod = [&](const MaskMod::Column& key, const MaskMod::Row& query) {
      return MaskMod::At(captures, head, query, key);
    };
    if constexpr (kPools) {
      mask = PoolMask<kColumns>(blocks, 0, existing, keys, query, mod);
    } else {
      // The backward kernels have no register to spare for a loop.
      constexpr int kRun = MaskMod::kLight || kColumns < 32 ? kColumns / 4 : 8;
      mask = FragmentMask::Of<kColumns, kRun>(
          blocks, existing, [&](int r, int column) { return mod(keys[r], query(column)); });
    }
    for (int r = 0; r < 2; ++r) mask.rows[r] = row + 8 * r < params.keys ? mask.rows[r] : 0;
  }
  return mask;
}

// A lane's stored bits, in a word that they fill.
template <int kColumns>
class MaskSlot {
 public:
  MaskSlot(const StoredMasks& masks, int b, int h, int row, unsigned first_column)
      : word_(reinterpret_cast<Word*>(masks.Rows(b, h, row)) + first_column / kColumns * 32 +
              Lane()) {}

  void Store(const FragmentMask& mask) const {
    *word_ = mask.rows[0] | static_cast<Word>(mask.rows[1]) << kRowBits;
  }

  FragmentMask Load() const {
    const Word word = *word_;
    return {{static_cast<unsigned>(word), static_cast<unsigned>(word >> kRowBits)}};
  }

 private:
  static constexpr int kRowBits = kColumns / 4;
  using Word = typename op::UnsignedOf<2 * kRowBits / 8>::Type;

  Word* word_;
};

// As WorkOutMask, for a tile that the map calls partial or that passes an end.
template <bool kColumnsAreKeys, int kColumns, class Params>
FragmentMask FindMask(const Params& params, const Captures& captures, int b, int h, int row,
                      int first_column, int end_column, bool partial) {
  if constexpr (kMasksAreStored) {
    if (end_column == 0) return {};
    return MaskSlot<kColumns>(params.masks, b, h, row, first_column).Load();
  } else {
    return WorkOutMask<kColumnsAreKeys, kColumns>(params, captures, b, h, row, first_column,
                                                  end_column, partial);
  }
}

}  // namespace kcd
