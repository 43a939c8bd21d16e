// A score mod's table (table.h), on its way through shared memory. Without one, these types are
// empty, and do nothing.
//
// Needs the generated ScoreMod and constants (mods.cc).

#pragma once

#include "kernels/device/tma.cuh"

namespace kcd {

// The table's elements for a fragment of kCount scores.
template <int kCount>
struct TableFragment {
  float operator()(int i) const { return Unpack<TableElement>(pairs[i / 2], i % 2); }

  unsigned pairs[kCount / 2];
};

template <int kStages, int kQueries, int kKeys, bool kPresent = kHasTable>
class TableTiles {
 public:
  // Call it before the arrival on `landed`.
  template <class P>
  void Load(const P& params, const Captures& captures, int stage, int b, int h, int first_query,
            int first_key, Barrier& landed) {
    const int2 head = ScoreMod::TableHead(captures, b, h);
    const Box box = {params.table, first_query, min(head.y, params.table_ends[1]),
                     min(head.x, params.table_ends[0])};
    landed.Expect(Tile::kBytes);
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      LoadBox(tiles_[stage].Panel(panel), box, first_key + panel * kPanelColumns, landed);
    }
  }

  // For a whole warp, whose 16 rows start at `row` of the tile.
  template <bool kKeysAreRows>
  auto Read(int stage, int row) const {
    constexpr int kColumns = kKeysAreRows ? kQueries : kKeys;
    TableFragment<kColumns / 2> fragment;
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const Tile& tile = tiles_[stage];
      LoadMatrices<kKeysAreRows>(
          kKeysAreRows ? tile.template Fragment<true>(column, row) : tile.Fragment(row, column),
          fragment.pairs + column / 4);
    }
    return fragment;
  }

 private:
  using Tile = SharedTile<kQueries, kKeys>;
  Tile tiles_[kStages];
};

template <int kStages, int kQueries, int kKeys>
struct TableTiles<kStages, kQueries, kKeys, false> {
  void Load(const Params&, const Captures&, int, int, int, int, int, Barrier&) {}
  template <bool>
  NoTable Read(int, int) const {
    return {};
  }
};

}  // namespace kcd
