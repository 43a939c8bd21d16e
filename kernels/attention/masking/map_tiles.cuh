// The kernel that makes a tile map (tile_map.cuh) from the mask mod, and reports that mod's faults.
//
// It is exact. Interval arithmetic decides most tiles from the least and greatest values that the
// mod's per-query and per-key terms take in them. The rest are evaluated position by position.
//
// Needs the generated Params, Captures, MaskMod, MaskBounds, kTileQueries, kTileKeys and kThreads.

#pragma once

#include "kernels/attention/common/sequence.cuh"
#include "kernels/attention/masking/tile_map.cuh"
#include "kernels/attention/mods/interval.cuh"
#include "kernels/attention/mods/terms.cuh"
#include "kernels/device/warp.cuh"

namespace kcd {

using interval::Interval;

constexpr int kWarps = kThreads / 32;

struct Finding {
  bool some_kept;
  bool some_masked;
  bool faulty;
};

// Examines the tiles of one head. Each method is for a whole warp. A position past an end stands in
// for the last one, which changes no answer.
class TileClassifier {
 public:
  TileClassifier(const Params& params, const Captures& captures, int b, int h)
      : sequence_(params, b), captures_(captures), head_(MaskMod::AtHead(captures, b, h)) {}

  const Sequence& sequence() const { return sequence_; }

  void BoundQueries(int tile, Interval* bounds) const {
    Bound<kTileQueries, MaskBounds::kRowTerms>(bounds, [&](int i, long long* terms) {
      MaskBounds::RowTerms(Row(tile * kTileQueries + i), terms);
    });
  }

  void BoundKeys(int tile, Interval* bounds) const {
    Bound<kTileKeys, MaskBounds::kColumnTerms>(bounds, [&](int i, long long* terms) {
      MaskBounds::ColumnTerms(Column(tile * kTileKeys + i), terms);
    });
  }

  // Bounds the mask over a tile by interval arithmetic. Each lane has a tile of its own.
  MaskBounds::Result Estimate(const Interval* queries, const Interval* keys) const {
    return MaskBounds::Over(captures_, head_, queries, keys);
  }

  Finding Evaluate(int query_tile, int key_tile, bool may_fault) const {
    constexpr int kPerLane = (kTileKeys + 31) / 32;
    MaskMod::Column columns[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      columns[i] = Column(key_tile * kTileKeys + (i * 32 + Lane()) % kTileKeys);
    }
    Finding found = {};
    int faults = 0;
#pragma unroll 1
    for (int i = 0; i < kTileQueries; i += 32) {
      const MaskMod::Row own = Row(query_tile * kTileQueries + i + Lane());
      // Neighbouring queries often agree in all that the mod reads of them, such as a document's
      // id.
      const bool differs = DiffersFromLane(own, Lane() - 1) || Lane() == 0;
      unsigned rest = __ballot_sync(kAllLanes, differs && i + Lane() < kTileQueries);
      for (; rest != 0; rest &= rest - 1) {
        const MaskMod::Row row = TermsOfLane(own, __ffs(rest) - 1);
        bool kept = false;
        bool masked = false;
#pragma unroll
        for (const MaskMod::Column& column : columns) {
          const MaskMod::Result result = MaskMod::At(captures_, head_, row, column);
          kept |= result.value;
          masked |= !result.value;
          faults |= result.faults;
        }
        found.some_kept |= __any_sync(kAllLanes, kept);
        found.some_masked |= __any_sync(kAllLanes, masked);
        if (found.some_kept && found.some_masked && !may_fault) return found;
      }
    }
    ReportFaults(captures_, faults);
    found.faulty = __any_sync(kAllLanes, faults != 0);
    return found;
  }

 private:
  MaskMod::Row Row(int query) const {
    return MaskMod::AtRow(captures_, head_, min(query, sequence_.queries() - 1));
  }
  MaskMod::Column Column(int key) const {
    return MaskMod::AtColumn(captures_, head_, min(key, sequence_.keys() - 1));
  }

  template <int kPositions, int kTerms, class TermsAt>
  static void Bound(Interval* bounds, TermsAt terms_at) {
    constexpr int kPerLane = (kPositions + 31) / 32;
    long long terms[kPerLane][kTerms + 1];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) terms_at((i * 32 + Lane()) % kPositions, terms[i]);
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      Interval hull = interval::Exactly(terms[0][term]);
#pragma unroll
      for (int i = 1; i < kPerLane; ++i) hull = Hull(hull, interval::Exactly(terms[i][term]));
#pragma unroll
      for (int lanes = 16; lanes > 0; lanes /= 2) {
        hull = Hull(hull, {__shfl_xor_sync(kAllLanes, hull.low, lanes),
                           __shfl_xor_sync(kAllLanes, hull.high, lanes)});
      }
      if (Lane() == 0) bounds[term] = hull;
    }
  }

  Sequence sequence_;
  const Captures& captures_;
  MaskMod::Head head_;
};

// A block makes one word of each of up to 32 lines.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    map_tiles(const __grid_constant__ Params params, const __grid_constant__ Captures captures) {
  __shared__ Interval query_bounds[32][MaskBounds::kRowTerms + 1];
  __shared__ Interval key_bounds[32][MaskBounds::kColumnTerms + 1];
  __shared__ MapWord words[32];
  __shared__ unsigned undecided[32];
  __shared__ unsigned may_fault[32];

  StartNextKernel();
  if constexpr (kHasSequences) AwaitPreviousKernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.work_counter = 0;

  const int word = blockIdx.x % params.words;
  const int first_line = blockIdx.x / params.words % params.line_groups * params.lines_per_block;
  const int plane = blockIdx.x / params.words / params.line_groups;
  int lines = min(params.lines_per_block, params.lines - first_line);
  int tiles = min(32, params.tiles_per_line - word * 32);
  const int warp = WarpIndex();
  const TileClassifier classifier(params, captures, plane / params.heads, plane % params.heads);
  const auto own_word = [&]() -> MapWord& {
    const long long line = static_cast<long long>(plane) * params.lines + first_line + threadIdx.x;
    return params.map[line * params.words + word];
  };
  if constexpr (kHasSequences) {
    // Tiles past a sequence's ends are empty.
    if (threadIdx.x < lines) own_word() = {};
    const Sequence& sequence = classifier.sequence();
    lines = min(lines, (sequence.queries() + kTileQueries - 1) / kTileQueries - first_line);
    tiles = min(tiles, (sequence.keys() + kTileKeys - 1) / kTileKeys - word * 32);
    if (lines <= 0 || tiles <= 0) return;
  }

  for (int i = warp; i < lines + tiles; i += kWarps) {
    if (i < lines) {
      classifier.BoundQueries(first_line + i, query_bounds[i]);
    } else {
      classifier.BoundKeys(word * 32 + i - lines, key_bounds[i - lines]);
    }
  }
  __syncthreads();

  for (int line = warp; line < lines; line += kWarps) {
    MaskBounds::Result bounds = {interval::Exactly(0), interval::Exactly(0)};
    if (Lane() < tiles) {
      bounds = classifier.Estimate(query_bounds[line], key_bounds[Lane()]);
    }
    const unsigned faulty = __ballot_sync(kAllLanes, !bounds.faults.Is(0));
    const unsigned open = __ballot_sync(kAllLanes, bounds.value.low != bounds.value.high) | faulty;
    const unsigned full = __ballot_sync(kAllLanes, bounds.value.Is(1));
    if (Lane() == 0) {
      words[line] = {full & ~open, 0};
      undecided[line] = open;
      may_fault[line] = faulty;
    }
  }
  __syncthreads();

  // The stride spreads a row of tiles, a column and a diagonal alike over the warps.
  for (int line = 0; line < lines; ++line) {
    for (int bit = (warp + 2 * line) % kWarps; bit < tiles; bit += kWarps) {
      if ((undecided[line] >> bit & 1) == 0) continue;
      const Finding found =
          classifier.Evaluate(first_line + line, word * 32 + bit, may_fault[line] >> bit & 1);
      if (Lane() == 0 && found.faulty) {
        words[line].MarkFaulty(bit);
      } else if (Lane() == 0 && found.some_kept) {
        atomicOr(&words[line].listed, 1U << bit);
        if (found.some_masked) atomicOr(&words[line].partial, 1U << bit);
      }
    }
  }
  __syncthreads();

  if (threadIdx.x < lines) own_word() = words[threadIdx.x];
}

}  // namespace kcd
