// Hopper's tensor memory accelerator, which copies boxes of a tensor to and from shared memory.

#pragma once

#include "kernels/device/barrier.cuh"
#include "kernels/device/fragment.cuh"
#include "kernels/device/row_range.cuh"
#include "kernels/device/shared_tile.cuh"

namespace kcd {

// The driver's CUtensorMap. It must stay in a __grid_constant__ parameter.
struct alignas(128) TensorMap {
  unsigned long long opaque[16];
};

// Where a box starts, but for its column: its other three coordinates, innermost first.
struct Box {
  const TensorMap& map;
  int y;
  int z;
  int w;
};

// A kernel parameter: a map whose boxes may end at any row. Later rows are read as zeros, and are
// not written.
//
// TMA checks only a dimension's own end. So this map's second dimension has just kRows, and a
// shorter box starts so far into it that the rest hangs over. The last two dimensions, with strides
// of 2^4 and 2^34 bytes, move that window to any offset, modulo 2^64.
template <int kRows>
struct RaggedMap {
  TensorMap map;
  // Of a batch entry, a head and a row, in units of 16 bytes.
  long long strides[3];
};

// `rows` must end where the tensor does.
inline Box BoxOf(const TensorMap& map, RowRange rows) { return {map, rows.first, rows.h, rows.b}; }

template <int kRows>
Box BoxOf(const RaggedMap<kRows>& ragged, RowRange rows) {
  constexpr unsigned kLow30 = (1U << 30) - 1;
  const int missing = kRows - min(max(rows.end - rows.first, 0), kRows);
  const long long offset = rows.b * ragged.strides[0] + rows.h * ragged.strides[1] +
                           (rows.first - missing) * ragged.strides[2];
  return {ragged.map, missing, static_cast<int>(offset & kLow30),
          static_cast<int>(offset >> 30 & kLow30)};
}

// One thread starts the copy, and `landed` counts its bytes.
inline void LoadBox(unsigned shared, const Box& box, int column, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared),
      "l"(&box.map), "r"(column), "r"(box.y), "r"(box.z), "r"(box.w), "r"(landed.address())
      : "memory");
}

// Fills as many of a tile's rows as a box has, from `first_row` on, which is a multiple of 8.
template <class Tile>
void LoadTile(Tile& tile, const Box& box, Barrier& landed, int first_row = 0) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    LoadBox(tile.Panel(panel) + first_row * 128, box, panel * kPanelColumns, landed);
  }
}

// Starts to bring what LoadTile would read into the L2 cache.
template <class Tile>
void PrefetchTile(const Box& box) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&box.map),
        "r"(panel * kPanelColumns), "r"(box.y), "r"(box.z), "r"(box.w));
  }
}

// The first use of a map would otherwise wait for it to come from memory.
template <class... Maps>
void PrefetchMaps(const Maps&... maps) {
  const auto prefetch = [](const Box& box) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&box.map));
  };
  (prefetch(BoxOf(maps, {})), ...);
}

inline void PrefetchBytes(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

// A plain run of bytes. It and both addresses are multiples of 16.
inline void LoadBytes(void* shared, const void* global, int bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(landed.address())
      : "memory");
}

// Adds a run of floats to global memory, each atomically. It is committed as a store is.
inline void AddFloats(void* global, const void* shared, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(SharedAddress(shared)), "r"(bytes)
      : "memory");
}

// Elements outside the tensor are dropped.
inline void StoreBox(const Box& box, int column, unsigned shared) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &box.map),
      "r"(column), "r"(box.y), "r"(box.z), "r"(box.w), "r"(shared)
      : "memory");
}

inline void CommitStores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores have read their shared memory.
inline void AwaitStoresRead() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Returns once all but the kPending newest have written, too.
template <int kPending = 0>
void AwaitStores() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

// A whole warp stores kColumns of a fragment (fragment.cuh), of which `pair(i)` gives each lane's
// packed pair i. They pass through `tile`, which is the warp's own, in as many turns as that needs.
// Lane 0 commits one store for each turn.
template <int kColumns, class Tile, class Map, class Pair>
void StoreThrough(Tile& tile, const Map& map, RowRange rows, int first_column, Pair pair) {
#pragma unroll
  for (int first = 0; first < kColumns; first += Tile::kColumns) {
    if (Lane() == 0) AwaitStoresRead();
    __syncwarp();
#pragma unroll
    for (int column = first; column < first + Tile::kColumns && column < kColumns; column += 16) {
      const int i = column / 4;
      const unsigned pairs[4] = {pair(i), pair(i + 1), pair(i + 2), pair(i + 3)};
      StoreMatrices(tile.Fragment(0, column - first), pairs);
    }
    FenceForAsyncUnits();
    __syncwarp();
    if (Lane() != 0) continue;
#pragma unroll
    for (int column = 0; column < Tile::kColumns && first + column < kColumns;
         column += kPanelColumns) {
      if (rows.first >= rows.end) break;
      StoreBox(BoxOf(map, rows), first_column + first + column, tile.Panel(column / kPanelColumns));
    }
    CommitStores();
  }
}

// Orders this thread's plain writes to global memory before TMA's accesses.
inline void FenceGlobalForTma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace kcd
