// A map by query, read in tiles of another size.

#pragma once

#include "kernels/attention/masking/tile_map.cuh"
#include "kernels/device/warp.cuh"

namespace kcd {

// A kernel parameter.
struct Remapping {
  TileMap source;
  int source_queries;
  int source_keys;
  int tile_queries;
  int tile_keys;
  int queries;
  int keys;

  // For a whole warp, whose lanes each name one of the new tiles. A tile is full if all that it
  // overlaps are, and faulty if any is. One past an end is empty.
  MapWord Word(int b, int h, int query_tile, int key_tile) const {
    const Overlap rows = OverlapOf(query_tile, tile_queries, source_queries, queries);
    const Overlap columns = OverlapOf(key_tile, tile_keys, source_keys, keys);
    bool visited = false;
    bool partial = false;
    bool faulty = false;
#pragma unroll 1
    for (int row = rows.first; row <= rows.last; ++row) {
#pragma unroll 1
      for (int column = columns.first; column <= columns.last; ++column) {
        const MapWord bits = source.At(b, h, row, column);
        visited |= bits.visited();
        partial |= !bits.listed || bits.partial;
        faulty |= bits.faulty();
      }
    }
    return {__ballot_sync(kAllLanes, visited && !faulty),
            __ballot_sync(kAllLanes, visited && partial)};
  }

 private:
  struct Overlap {
    int first;
    int last;
  };

  // Which of the source's tiles a new one overlaps, along one dimension.
  static Overlap OverlapOf(int tile, int size, int source_size, int length) {
    if (tile * size >= length) return {0, -1};
    return {tile * size / source_size, (min((tile + 1) * size, length) - 1) / source_size};
  }
};

// For ListedTiles: one line of the new map by query, whose words a whole warp works out on demand.
struct RemappedLine {
  const Remapping& remapping;
  int b;
  int h;
  int line;

  MapWord operator[](int word) const { return remapping.Word(b, h, line, word * 32 + Lane()); }
};

template <bool kMapped>
auto TilesOfLine(const Remapping& remapping, int b, int h, int line, int tiles) {
  if constexpr (kMapped) {
    return ListedTiles(RemappedLine{remapping, b, h, line}, tiles);
  } else {
    return AllTiles(tiles);
  }
}

}  // namespace kcd
