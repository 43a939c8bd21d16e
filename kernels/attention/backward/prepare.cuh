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
//   longer sum to 0. A captured tensor's gradient adds up whole rows, and a slope such as ALiBi's
//   distance multiplies that error by hundreds. In float32 it is the largest error. In both cases,
//   kWeighEveryRow is set. A Table has an element for each score, so its gradient needs none.
//
// Needs the generated Params, Captures, mods and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/places.cuh"
#include "kernels/attention/mainloop/key_walk.cuh"

namespace kcd {

// From this magnitude on, the last place of a float32 `lse` moves a weight by an eighth of
// Element's last place.
constexpr float kHugeLse = kIsHalf<Element> ? 0x1p10F : 0x1p13F;

struct Shared {
  WalkTiles tiles;
  SharedTile<kTileQueries, kPaddedValueDim, sizeof(Element)> grad_out;
};
static_assert(sizeof(Shared) == kSharedBytes && kFragments == 1);

// The terms of one of a lane's two rows.
struct RowTerms {
  float offset = -Infinity();
  float shift = 0;
  float delta = 0;
  bool must_weigh = false;
  // The share of the row's softmax that its sink has.
  float sink_weight = 0;
};

inline float Dot(uint4 a, uint4 b, float sum) {
  constexpr int kCount = 16 / sizeof(Element);
  const auto* x = reinterpret_cast<const Element*>(&a);
  const auto* y = reinterpret_cast<const Element*>(&b);
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum = fmaf(op::Cast<float>(x[i]), op::Cast<float>(y[i]), sum);
  return sum;
}

// A whole warp calls this to find the terms of 16 queries from `lse` and `out`.
inline void ReadTerms(const Params& params, Work work, int first_query, RowTerms (&terms)[2]) {
  constexpr int kChunk = 16 / sizeof(Element);
  const Sequence sequence(params, work.b);
  RowRange queries[2];
  float lse[2];
  for (int r = 0; r < 2; ++r) {
    queries[r] =
        sequence.Queries(work.h, min(first_query + FragmentRow(r), sequence.queries() - 1));
    lse[r] = params.lse.At(queries[r]);
  }
  float sums[2] = {};
#pragma unroll 4
  for (int first = 0; first < kValueDim && !kWeighEveryRow; first += 4 * kChunk) {
    const int column = first + Lane() % 4 * kChunk;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto load = [&](const auto& tensor) {
        return tensor.LoadChunk(tensor.Row(queries[r]), column);
      };
      sums[r] = Dot(load(params.out), load(params.grad_out), sums[r]);
    }
  }
  for (int r = 0; r < 2; ++r) {
    const float delta = QuadSum(sums[r]);
    if (first_query + FragmentRow(r) >= sequence.queries() || lse[r] == -Infinity()) continue;
    terms[r] = {-lse[r] * kLog2E, 0, delta,
                fabsf(lse[r]) >= (kWeighEveryRow ? 0 : kHugeLse) && lse[r] != Infinity()};
    if constexpr (kHasSinks) {
      const float sink = params.sinks.At(0, work.h, 0);
      terms[r].sink_weight = sink == lse[r] ? 1 : expf(sink - lse[r]);
    }
  }
}

// For the whole block. Replaces the terms of the rows that must be weighed.
inline void Weigh(const Params& params, KeyWalk& walk, Shared& shared, RowTerms (&terms)[2]) {
  walk.StartRowCopy(params.grad_out, shared.grad_out);
  // These sums are float64, so that their error does not grow with the number of tiles.
  double weighted[2] = {};
  double total[2] = {};
  walk.Run(
      params.remapping, shared.tiles,
      [&](int, int first_key, const Weights& weights, bool must_rescale,
          const float (&rescale)[2]) {
        Weights gradients[1] = {};
        AddProduct<Element, kTf32, kPaddedValueDim>(
            gradients, SumOverColumns(shared.grad_out, walk.first_row()),
            SumOverColumns(shared.tiles.value));
        walk.rows(0).Drop(gradients[0], first_key);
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
    if (!terms[r].must_weigh || total[r] == 0) continue;
    if constexpr (kHasSinks) {
      const float unit = ScoreMod::kPresent ? 1 : params.scale;
      const float reference = walk.rows(0).softmax().reference(r) * unit;
      const double own = expf(params.sinks.At(0, walk.work().h, 0) - reference);
      terms[r].sink_weight = static_cast<float>(1 / (1 + total[r] / own));
      total[r] += own;
    }
    terms[r].offset = -log2f(static_cast<float>(total[r]));
    terms[r].shift = walk.rows(0).softmax().reference(r);
    terms[r].delta =
        static_cast<float>(weighted[r] / total[r] * (kDropout ? params.dropout_scale : 1));
  }
}

// A whole warp calls this to store the terms of its 16 queries.
inline void WriteStrip(const Params& params, Work work, int first_query,
                       const RowTerms (&terms)[2]) {
  const auto& sums = params.query_sums;
  const long long first = RowOfSums(params, work.b, work.h, first_query);
  const bool shifted = __any_sync(kAllLanes, terms[0].shift != 0 || terms[1].shift != 0);
  if (Lane() == 0) sums.shifted[first / 16] = shifted;
  float sink_gradient = 0;
  if (const int r = Lane() % 4; r < 2) {
    const RowTerms own = r == 0 ? terms[0] : terms[1];
    const bool has_grad_lse = params.grad_lse.data != nullptr &&
                              (own.offset != -Infinity() || (kHasSinks && own.sink_weight != 0));
    const int row = FragmentRow(r);
    QueryTerms& pair = sums.terms[(first + row) / 2];
    pair.offset[row % 2] = own.offset;
    const RowRange query = Sequence(params, work.b).Queries(work.h, first_query + row);
    const float delta = own.delta - (has_grad_lse ? params.grad_lse.At(query) : 0);
    pair.delta[row % 2] = delta;
    sums.shifts[first + row] = own.shift;
    if (own.sink_weight != 0) sink_gradient = -own.sink_weight * delta;
  }
  if constexpr (kHasSinks) {
    for (int lanes = 16; lanes > 0; lanes /= 2) {
      sink_gradient += __shfl_xor_sync(kAllLanes, sink_gradient, lanes);
    }
    if (Lane() == 0) params.sink_gradients[first / 16] = sink_gradient;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 3)
    attention_prepare(const __grid_constant__ Params params,
                      const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  // When every row is weighed this kernel is long, and the main kernel's waiting blocks would only
  // be in its way.
  if (!kWeighEveryRow) StartNextKernel();
  const auto& sums = params.query_sums;
  for (unsigned i = blockIdx.x * kThreads + threadIdx.x; i < sums.owners;
       i += gridDim.x * kThreads) {
    sums.progress[i] = {};
    if (i == 0) *sums.tickets = 0;
  }
  // One block runs even if there are no queries.
  if (KeyWalk::HasTile(params)) {
    KeyWalk walk(params, captures);
    const Work work = walk.work();
    const int first_query = walk.first_query(0);
    RowTerms terms[2];
    ReadTerms(params, work, first_query, terms);
    if constexpr (kSeesAllKeys) {
      // The main kernel does not write the queries that see no key.
      const float zeros[kDim / 2] = {};
      if (kMapped) {
        params.grad_query.StoreFragment(walk.sequence().Queries(work.h, first_query), 0, zeros,
                                        {0, 0});
      }
    } else if (sums.OwnerOf(kHasSequences ? 0 : work.b, work.h) < sums.margin &&
               !IsSpare(walk.sequence().Queries(work.h, first_query))) {
      float4* to_clear = sums.Fragment(RowOfSums(params, work.b, work.h, first_query), 0);
      for (int i = Lane(); i < 16 * kDim / 4; i += 32) to_clear[i] = {};
    }
    if (__syncthreads_or(terms[0].must_weigh || terms[1].must_weigh)) {
      Weigh(params, walk, shared_memory[0], terms);
    }
    WriteStrip(params, work, first_query, terms);
  }
  // This kernel may have started beside those that make the maps. The main kernel waits only for
  // this one, so this one must wait for them.
  if (kMapped && blockIdx.x == 0) AwaitPreviousKernel();
}

}  // namespace kcd
