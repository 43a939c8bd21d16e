// Which elements of a fragment of scores are kept. That does not depend on the scores, so a kernel
// can work it out while the product that makes them runs.
//
// Needs the generated MaskMod, kHasLists, kBlockQueries and kBlockKeys. ReadBlocks reads the lists'
// own map only if those two are not 0.

#pragma once

#include "kernels/attention/masking/tile_map.cuh"
#include "kernels/device/fragment.cuh"

namespace kcd {

// Below, a word has one bit for each of a lane's columns, from left to right.
inline int ColumnOfBit(int bit) { return FragmentColumn(bit / 2 * 4 + bit % 2); }

// What the caller's lists say of a fragment whose corner is at `row` and `column`. For a whole
// warp. The lists decide: an unlisted block is masked, a full one is kept, and only a partial one
// consults the mask mod. A tile that lies within one block is what its own map says, and without
// lists all is partial.
template <bool kColumnsAreKeys, class Params>
MapWord ReadBlocks(const Params& params, int b, int h, int row, int column, bool tile_is_partial) {
  if constexpr (kBlockKeys != 0) {
    // The compiler warns of a division by 0 even in code that it discards.
    constexpr int kQueries = kBlockKeys != 0 ? kBlockQueries : 1;
    constexpr int kKeys = kBlockKeys != 0 ? kBlockKeys : 1;
    column += Lane() / 2 * 8;
    const int query = kColumnsAreKeys ? row : column;
    const int key = kColumnsAreKeys ? column : row;
    MapWord block = {};
    if (query < params.queries && key < params.keys) {
      block = params.blocks.At(b, h, query / kQueries, key / kKeys);
    }
    return {__ballot_sync(kAllLanes, block.listed), __ballot_sync(kAllLanes, block.partial)};
  } else {
    return {~0U, tile_is_partial || !kHasLists ? ~0U : 0};
  }
}

// Keeps only the bits of a fragment's first `existing` columns. In the result, every partial column
// is also listed.
template <int kColumns>
MapWord WithinColumns(MapWord blocks, int existing) {
  const int left = max(min(existing, kColumns) - ColumnOfBit(0), 0);
  const unsigned listed = blocks.listed & __funnelshift_lc(~0U, 0, left / 8 * 2 + min(left % 8, 2));
  return {listed, blocks.partial & listed};
}

struct FragmentMask {
  static FragmentMask All() { return {{~0U, ~0U}}; }

  // The mask of a fragment of kColumns, at most 128, of which only the first `existing_columns` can
  // be kept. `mod(r, column)` evaluates the mask mod in this lane's row r.
  //
  // A loop takes kRun columns of a lane at a time. Longer runs are slower to compile, and spill
  // registers if the mod has look-ups.
  template <int kColumns, int kRun = (kColumns < 32 ? kColumns / 4 : 8), class Mod>
  static FragmentMask Of(MapWord blocks, int existing_columns, Mod mod) {
    const MapWord existing = WithinColumns<kColumns>(blocks, existing_columns);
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
          if (existing.partial >> first >> bit & 1) mask.faults[r] |= result.faults;
        }
        mask.rows[0] |= runs[0] << first;
        mask.rows[1] |= runs[1] << first;
      }
    }
    mask.Obey(existing);
    return mask;
  }

  // As Of, for a band (band.h). `row` is the first of this lane's two.
  template <int kColumns, bool kColumnsAreKeys, class Band>
  static FragmentMask OfBand(MapWord blocks, int existing_columns, const Band& band, int row,
                             int first_column) {
    // The band, in columns less rows.
    const int first = kColumnsAreKeys ? band.band_first : 1 - band.band_end;
    const int end = kColumnsAreKeys ? band.band_end : 1 - band.band_first;
    FragmentMask mask = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int corner = first_column - (row + 8 * r);
      const auto below = [&](int edge) {
        return WithinColumns<kColumns>({~0U, 0}, min(max(edge, corner), corner + kColumns) - corner)
            .listed;
      };
      mask.rows[r] = below(end) & ~below(first);
    }
    mask.Obey(WithinColumns<kColumns>(blocks, existing_columns));
    return mask;
  }

  // Overrules the mod outside the partial blocks.
  void Obey(MapWord blocks) {
    for (unsigned& row : rows) row = blocks.listed & (row | ~blocks.partial);
  }

  static int BitOf(int element) { return element / 4 * 2 + element % 2; }
  bool Keeps(int element) const { return rows[element / 2 % 2] >> BitOf(element) & 1; }
  void Keep(int element) { rows[element / 2 % 2] |= 1U << BitOf(element); }

  // Whether any element is kept in row r of a fragment of kCount elements.
  template <int kCount>
  bool KeepsAny(int r) const {
    return rows[r] << (32 - kCount / 2) != 0;
  }

  unsigned rows[2];
  // The mask mod's faults in each row, at the positions where it was consulted.
  int faults[2];
};

}  // namespace kcd
