// Which elements of a fragment of scores are kept. That does not depend on the scores, so a kernel
// can work it out while the product that makes them runs.
//
// Needs the generated MaskMod, kMasksAreStored, kBlockQueries and kBlockKeys. Those two are 0
// without block lists.

#pragma once

#include "kernels/attention/masking/tile_map.cuh"
#include "kernels/device/fragment.cuh"

namespace kcd {

constexpr bool kHasLists = kBlockKeys != 0;

// Below, a word has one bit for each of a lane's columns, from left to right.
inline int ColumnOfBit(int bit) { return FragmentColumn(bit / 2 * 4 + bit % 2); }

// What the caller's lists say of a fragment whose corner is at `query` and `key`. For a whole warp.
// The lists decide: an unlisted block is masked, a full one is kept, and only a partial one
// consults the mask mod. Without lists, all is partial.
template <bool kColumnsAreKeys, class Params>
MapWord ReadBlocks(const Params& params, int b, int h, int query, int key) {
  if constexpr (kHasLists) {
    // The compiler warns of a division by 0 even in code that it discards.
    constexpr int kQueries = kHasLists ? kBlockQueries : 1;
    constexpr int kKeys = kHasLists ? kBlockKeys : 1;
    (kColumnsAreKeys ? key : query) += Lane() / 2 * 8;
    MapWord block = {};
    if (query < params.queries && key < params.keys) {
      block = params.blocks.At(b, h, query / kQueries, key / kKeys);
    }
    return {__ballot_sync(kAllLanes, block.listed), __ballot_sync(kAllLanes, block.partial)};
  } else {
    return {~0U, ~0U};
  }
}

struct FragmentMask {
  static FragmentMask All() { return {{~0U, ~0U}}; }

  // For a fragment of kColumns, at most 128, of which only the first `existing` can be kept.
  // `mod(r, column)` evaluates the mask mod in this lane's row r.
  //
  // A loop takes kRun columns of a lane at a time. Longer runs are slower to compile, and spill
  // registers if the mod has look-ups.
  template <int kColumns, int kRun = (kColumns < 32 ? kColumns / 4 : 8), class Mod>
  static FragmentMask Of(MapWord blocks, int existing, Mod mod) {
    const int left = max(min(existing, kColumns) - ColumnOfBit(0), 0);
    const unsigned listed =
        blocks.listed & __funnelshift_lc(~0U, 0, left / 8 * 2 + min(left % 8, 2));
    const unsigned consulted = blocks.partial & listed;
    FragmentMask mask = {};
    if (blocks.partial != 0) {
      static_assert(kColumns / 4 % kRun == 0);
#pragma unroll 1
      for (int first = 0; first < kColumns / 4; first += kRun) {
        unsigned runs[2] = {};
#pragma unroll
        for (int i = 0; i < 2 * kRun; ++i) {
          const int r = i % 2;
          const int bit = i / 2;
          const MaskMod::Result result = mod(r, 4 * first + ColumnOfBit(bit));
          if (result.value) runs[r] |= 1U << bit;
          if (consulted >> first >> bit & 1) mask.faults[r] |= result.faults;
        }
        mask.rows[0] |= runs[0] << first;
        mask.rows[1] |= runs[1] << first;
      }
    }
    for (unsigned& row : mask.rows) row = listed & (row | ~consulted);
    return mask;
  }

  bool Keeps(int element) const {
    return rows[element / 2 % 2] >> (element / 4 * 2 + element % 2) & 1;
  }

  // In row r of a fragment of kCount elements.
  template <int kCount>
  bool KeepsAny(int r) const {
    return rows[r] << (32 - kCount / 2) != 0;
  }

  unsigned rows[2];
  // The mod's, where it was consulted.
  int faults[2];
};

// For a whole warp, whose fragment has 16 consecutive rows of one head. `row` is this lane's first.
// Columns from `end_column` on are masked, and so are rows past the last key.
template <bool kColumnsAreKeys, int kColumns, class Params>
FragmentMask WorkOutMask(const Params& params, const Captures& captures, int b, int h, int row,
                         int first_column, int end_column) {
  const MaskMod::Head head = MaskMod::AtHead(captures, b, h);
  if constexpr (kColumnsAreKeys) {
    const MaskMod::Row rows[2] = {MaskMod::AtRow(captures, head, row),
                                  MaskMod::AtRow(captures, head, row + 8)};
    return FragmentMask::Of<kColumns>(
        ReadBlocks<true>(params, b, h, row & ~15, first_column), end_column - first_column,
        [&](int r, int column) {
          return MaskMod::At(captures, head, rows[r],
                             MaskMod::AtColumn(captures, head, first_column + column));
        });
  } else {
    const MaskMod::Column keys[2] = {MaskMod::AtColumn(captures, head, row),
                                     MaskMod::AtColumn(captures, head, row + 8)};
    // The backward kernels have no register to spare for a loop.
    constexpr int kRun = MaskMod::kLight || kColumns < 32 ? kColumns / 4 : 8;
    FragmentMask mask = FragmentMask::Of<kColumns, kRun>(
        ReadBlocks<false>(params, b, h, first_column, row & ~15), end_column - first_column,
        [&](int r, int column) {
          return MaskMod::At(captures, head, MaskMod::AtRow(captures, head, first_column + column),
                             keys[r]);
        });
    for (int r = 0; r < 2; ++r) mask.rows[r] = row + 8 * r < params.keys ? mask.rows[r] : 0;
    return mask;
  }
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
                      int first_column, int end_column) {
  if constexpr (kMasksAreStored) {
    if (end_column == 0) return {};
    return MaskSlot<kColumns>(params.masks, b, h, row, first_column).Load();
  } else {
    return WorkOutMask<kColumnsAreKeys, kColumns>(params, captures, b, h, row, first_column,
                                                  end_column);
  }
}

}  // namespace kcd
