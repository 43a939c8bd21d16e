// The kernel before the backward pass's main one. It finds each query's terms (query_sums.cuh), and
// clears the counters and the first heads' sums. A block takes a tile of queries.
//
// The terms usually follow from `lse` and `out`. Where those have been rounded too coarsely, the
// block goes through the keys and weighs the row again:
//
// - A huge `lse` has lost the logarithm of the row's sum, as under a mask that adds -1e9 to every
//   score. The row's terms then keep a score near its largest, the shift, apart from that sum. This
//   relies on the main kernel's scores having the same bits as these.
// - The rounding of `out` leaves a row's score gradients all off in one direction, so they no
// longer
//   sum to 0. A captured tensor's gradient adds up whole rows, and a slope such as ALiBi's distance
//   multiplies that error by hundreds. In float32 it is the largest error. Both kWeighEveryRow.
//
// Needs the generated Params, Captures, mods and constants (backward.cc).

#pragma once

#include "kernels/attention/forward/key_walk.cuh"

namespace kcd {

// From here on, the last place of a float32 `lse` moves a weight by an eighth of Element's.
constexpr float kHugeLse = kIsHalf<Element> ? 0x1p10F : 0x1p13F;

struct Shared {
  WalkTiles tiles;
  SharedTile<kTileQueries, kPaddedValueDim, sizeof(Element)> grad_out;
};
static_assert(sizeof(Shared) == kSharedBytes && kFragments == 1);

// Of the row that a lane writes. A quad's first two lanes have one each.
struct RowTerms {
  float offset;
  float shift;
  // Before grad_lse is taken from it.
  float delta;
};

inline bool HasOwnRow() { return Lane() % 4 < 2; }
inline int OwnRow() { return FragmentRow(Lane() % 2); }

template <class T>
T OfOwnRow(const T (&rows)[2]) {
  return Lane() % 2 == 0 ? rows[0] : rows[1];
}

inline void Write(const Params& params, Work work, int query, RowTerms terms) {
  if (params.grad_lse.data != nullptr && terms.offset != -Infinity()) {
    terms.delta -= params.grad_lse.At(work.b, work.h, query);
  }
  const auto& sums = params.query_sums;
  const long long row = sums.Row(work.b, work.h, query);
  sums.terms[row / 2].offset[query % 2] = terms.offset;
  sums.terms[row / 2].delta[query % 2] = terms.delta;
  sums.shifts[row] = terms.shift;
}

inline float Dot(uint4 a, uint4 b, float sum) {
  constexpr int kCount = 16 / sizeof(Element);
  const auto* x = reinterpret_cast<const Element*>(&a);
  const auto* y = reinterpret_cast<const Element*>(&b);
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum = fmaf(op::Cast<float>(x[i]), op::Cast<float>(y[i]), sum);
  return sum;
}

// For a whole warp. Writes the terms that follow from `lse` and `out`, and gives whether this
// lane's own row must be weighed.
inline bool WriteUsualTerms(const Params& params, Work work, int first_query) {
  constexpr int kChunk = 16 / sizeof(Element);
  const int query = first_query + OwnRow();
  const float lse = query < params.queries ? params.lse.At(work.b, work.h, query) : -Infinity();
  float deltas[2] = {};
#pragma unroll 4
  for (int first = 0; first < kValueDim && !kWeighEveryRow; first += 4 * kChunk) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int position = min(first_query + FragmentRow(r), params.queries - 1);
      const auto load = [&](const auto& tensor) {
        return tensor.LoadChunk(tensor.Row(work.b, work.h, position), first + Lane() % 4 * kChunk);
      };
      deltas[r] = Dot(load(params.out), load(params.grad_out), deltas[r]);
    }
  }
  for (float& delta : deltas) delta = QuadSum(delta);
  const RowTerms terms = lse == -Infinity() ? RowTerms{-Infinity(), 0, 0}
                                            : RowTerms{-lse * kLog2E, 0, OfOwnRow(deltas)};
  if (HasOwnRow()) Write(params, work, query, terms);
  return HasOwnRow() && fabsf(lse) >= (kWeighEveryRow ? 0 : kHugeLse) && fabsf(lse) != Infinity();
}

// float32's accuracy needs sums whose error does not grow with the number of tiles.
inline auto NoSum() {
  if constexpr (kWeighEveryRow) {
    return 0.0;
  } else {
    return 0.0F;
  }
}

// For the whole block. Replaces the terms of each lane's own row, if that `must_be_weighed`.
inline void Weigh(const Params& params, KeyWalk& walk, Shared& shared, bool must_be_weighed) {
  walk.StartRowCopy(params.grad_out, shared.grad_out);
  decltype(NoSum()) weighted[2] = {};
  decltype(NoSum()) total[2] = {};
  walk.Run(
      params.remapping, shared.tiles,
      [&](int, const Weights& weights, bool must_rescale, const float (&rescale)[2]) {
        Weights gradients[1] = {};
        AddProduct<Element, kTf32, kPaddedValueDim>(
            gradients, SumOverColumns(shared.grad_out, walk.first_row()),
            SumOverColumns(shared.tiles.value));
        float products[2] = {};
        float sums[2] = {};
#pragma unroll
        for (int i = 0; i < kTileKeys / 2; ++i) {
          // A masked key's value may be NaN.
          float& product = products[i / 2 % 2];
          if (weights[i] != 0) product = fmaf(weights[i], gradients[0][i], product);
          sums[i / 2 % 2] += weights[i];
        }
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const float factor = must_rescale ? rescale[r] : 1;
          weighted[r] = weighted[r] * factor + products[r];
          total[r] = total[r] * factor + sums[r];
        }
      },
      [] {});

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    for (int lanes = 1; lanes < 4; lanes *= 2) {
      weighted[r] += __shfl_xor_sync(kAllLanes, weighted[r], lanes);
      total[r] += __shfl_xor_sync(kAllLanes, total[r], lanes);
    }
  }
  // This takes the whole warp, so it comes before any lane leaves.
  const int query = walk.first_query(0) + OwnRow();
  if (!must_be_weighed || OfOwnRow(total) == 0) return;
  const Softmax& softmax = walk.rows(0).softmax();
  Write(params, walk.work(), query,
        {-log2f(static_cast<float>(OfOwnRow(total))),
         OfOwnRow({softmax.reference(0), softmax.reference(1)}),
         static_cast<float>(OfOwnRow(weighted) / OfOwnRow(total))});
}

extern "C" __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    attention_prepare(const __grid_constant__ Params params,
                      const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  // Beside a long kernel, the main one's waiting blocks would only be in the way.
  if (!kWeighEveryRow) StartNextKernel();
  const auto& sums = params.query_sums;
  for (unsigned i = blockIdx.x * kThreads + threadIdx.x; i < sums.owners;
       i += gridDim.x * kThreads) {
    sums.progress[i] = {};
    if (i == 0) *sums.tickets = 0;
  }
  // One block runs even if there are no queries.
  if (params.order.tiles != 0) {
    KeyWalk walk(params, captures);
    const Work work = walk.work();
    const int first_query = walk.first_query(0);
    const long long first_row = sums.Row(work.b, work.h, first_query);
    const bool must_be_weighed = WriteUsualTerms(params, work, first_query);
    const bool shifted = __any_sync(kAllLanes, must_be_weighed);
    if (Lane() == 0) sums.shifted[first_row / 16] = shifted;
    if (sums.OwnerOf(work.b, work.h) < sums.margin) {
      float4* to_clear = sums.Fragment(first_row, 0);
      for (int i = Lane(); i < 16 * kDim / 4; i += 32) to_clear[i] = {};
    }
    if (__syncthreads_or(shifted)) Weigh(params, walk, shared_memory[0], must_be_weighed);
  }
  // This may have started beside the kernels that make the maps, and the main one waits only for
  // it.
  if (kMapped && blockIdx.x == 0) AwaitPreviousKernel();
}

}  // namespace kcd
