// Keeps the values of keys that no query sees out of the output. Their weights are 0, but 0 times a
// NaN or an infinity is NaN, and the unused part of a cache may hold anything.
//
// Such a value spoils its column in every row of the product. So a forward kernel tests one row of
// each finished tile. Only if that is not finite does it compute the tile again, and this time it
// clears those values in shared memory before each product. Nothing else changes, so the result has
// the bits that it would have had with zeros in their place.
//
// Needs what query_rows.cuh does.

#pragma once

#include "kernels/attention/mainloop/query_rows.cuh"
#include "kernels/device/shared_tile.cuh"

namespace kcd {

// A whole warp calls this to test each lane's first row, where `counts` is set. Finite numbers past
// 1e19 may also give true.
template <int kCount>
bool MayBeNonFinite(const float (&out)[kCount], bool counts) {
  float probes[2] = {};
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    probes[i / 4 % 2] = fmaf(out[i], out[i + 1], probes[i / 4 % 2]);
  }
  return __any_sync(kAllLanes, counts & !(fabsf(probes[0] + probes[1]) < Infinity()));
}

// Zeroes the rows whose `rescale` is 0, which ScaleRows leaves NaN if they were not finite. Under
// an additive mask, hidden keys have weight until the first visible key brings such a `rescale`.
template <int kCount>
void ClearFadedRows(float (&out)[kCount], const float (&rescale)[2]) {
#pragma unroll
  for (int i = 0; ScoreMod::kPresent && i < kCount; ++i) {
    out[i] = rescale[i / 2 % 2] == 0 ? 0 : out[i];
  }
}

// Records in shared memory which of a tile's keys have weight in some row. The caller must order
// Forget before every Note, those before ClearOthers, and that before the product.
template <int kKeys>
struct alignas(16) SeenKeys {
  // Marks every key unseen. Each of kCallers threads calls it.
  template <int kCallers>
  void Forget(int thread) {
    // With a count that differed between lanes, ptxas would give the loop around this one no
    // uniform registers.
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kCallers) {
      if (first + thread < kKeys) seen[first + thread] = 0;
    }
  }

  // Marks the keys that have weight. Each warp that multiplies the tile's values calls it.
  // `bits(i)` is not 0 if element i of the warp's fragment of weights is not.
  template <class Bits>
  void Note(const QueryRows& rows, Bits bits) {
    unsigned counts[2];
    for (int r = 0; r < 2; ++r) counts[r] = rows.exists(r) ? ~0U : 0;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (i % 4 >= 2) continue;
      atomicOr(&seen[FragmentColumn(i)], (bits(i) & counts[0]) | (bits(i + 2) & counts[1]));
    }
  }

  void Note(const QueryRows& rows, const float (&weights)[kKeys / 2]) {
    Note(rows, [&](int i) { return __float_as_uint(weights[i]); });
  }

  // Zeroes the values of unseen keys, and marks every key unseen again. Each of kClearers threads
  // calls it.
  template <int kClearers, class Tile>
  void ClearOthers(Tile& values, int thread) {
#pragma unroll 1
    for (int key = thread; key < kKeys; key += kClearers) {
      const int end = seen[key] == 0 ? Tile::kColumns : 0;
      seen[key] = 0;
#pragma unroll 1
      for (int column = 0; column < end; column += Tile::kChunkColumns) {
        StoreChunk(values.Chunk(key, column), {});
      }
    }
  }

  // For each key, the OR of the bits of its weights.
  unsigned seen[kKeys];
};

}  // namespace kcd
