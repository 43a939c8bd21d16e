// Attention's backward pass on Hopper.
//
// One persistent block runs on each multiprocessor. It takes a tile of keys at a time, and keeps
// their dK and dV in registers. One producer thread copies in the tiles of queries that attend to
// them, and for each of those two consumer warpgroups compute
//
//   S' = K Q'    dP' = V dO'    P', dS' from both
//   dV += P' dO    dK += dS' Q    dQ = dS K
//
// Each warpgroup has 64 keys of its own, and the two meet only for dQ, which sums over all the
// keys: dS goes through shared memory, and each computes half. At a head dim past 128, 64 keys'
// gradients fill the registers of both, so they share those keys and take half of the columns each.
//
// Needs the generated Params, Captures, mods and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/epilogue.cuh"
#include "kernels/attention/backward/key_rows.cuh"
#include "kernels/device/tma.cuh"
#include "kernels/device/wgmma.cuh"

namespace kcd {

constexpr int kConsumerWarps = 8;
constexpr bool kSharesKeys = kTileKeys == kWarpgroupRows;
constexpr int kOwnColumns = kSharesKeys ? kDim / 2 : kDim;
constexpr bool kSplitsQueries = kTileQueries == 2 * kWarpgroupRows;
constexpr int kSumColumns = kSplitsQueries ? kDim : kDim / 2;

using KeyTile = SharedTile<kTileKeys, kDim>;
using QueryTile = SharedTile<kTileQueries, kDim>;

struct Shared {
  KeyTile key;
  KeyTile value;
  QueryTile query[kStages];
  QueryTile grad_out[kStages];
  // dS is double-buffered, since one warpgroup may write the next while the other still reads the
  // last.
  SharedTile<kTileKeys, kTileQueries> grad_scores[2];
  // Each warp's share of dQ, on its way to the sums.
  float4 shares[kConsumerWarps][kStagesSums ? kSumColumns * 4 : 1];
  QueryTerms terms[kStages][kTileQueries / 2];
  float shifts[kStages][kTileQueries];
  Step steps[kStages];
  Pipe<kStages> pipe;
  // Announces tiles of keys to the consumer and epilogue warps. A rank of -1 ends the work.
  Work work[2];
  Pipe<2> work_pipe;
  // Opens when all of a tile's shares of dQ have arrived in the sums.
  Barrier summed[2];
  Pipe<1> key_pipe;
  // With sequences: the tile that each of `work` stands for, and its FirstRowOf.
  Work key_tiles[2];
  int first_rows[2];
};
static_assert(sizeof(Shared) == kSharedBytes);

inline const Work& OwnedKeys(const Shared& shared, unsigned tile) {
  return (kHasSequences ? shared.key_tiles : shared.work)[tile % 2];
}

inline long long RowOfStep(const Params& params, const Shared& shared, unsigned tile,
                           const Step& step, int query) {
  return RowOfSums(params, kHasSequences ? shared.first_rows[tile % 2] : 0, step.b, step.h, query);
}

// Loads one step's tiles for the consumers. Returns false for the step that marks the end.
inline bool SendStep(const Params& params, Shared& shared, Step step, unsigned tile, unsigned use) {
  const int stage = use % kStages;
  const auto& sums = params.query_sums;
  const long long row = RowOfStep(params, shared, tile, step, step.first_query);
  const bool shifted =
      step.first_query >= 0 && (kWeighEveryRow || sums.IsShifted<kTileQueries>(row));
  Barrier& landed = shared.pipe.Claim(use);
  step.shifted = shifted;
  shared.steps[stage] = step;
  if (step.first_query < 0) {
    landed.Arrive();
    return false;
  }
  const int shift_bytes = step.shifted ? sizeof shared.shifts[0] : 0;
  landed.ArriveExpecting(2 * QueryTile::kBytes + sizeof shared.terms[0] + shift_bytes);
  const RowRange queries = Sequence(params, step.b).Queries(step.h, step.first_query);
  LoadTile(shared.query[stage], BoxOf(params.query, queries), landed);
  LoadTile(shared.grad_out[stage], BoxOf(params.grad_out, queries), landed);
  LoadBytes(shared.terms[stage], sums.terms + row / 2, sizeof shared.terms[0], landed);
  if (step.shifted) LoadBytes(shared.shifts[stage], sums.shifts + row, shift_bytes, landed);
  return true;
}

// The producer takes the next tile of keys while the consumers are at the last step of the one
// before.
inline void RunProducer(const Params& params, Shared& shared) {
  unsigned use = 0;
  for (unsigned tile = 0;; ++tile) {
    const unsigned ticket = atomicAdd(params.query_sums.tickets, 1);
    const Work work = ticket < params.order.tiles ? params.order.At(ticket) : Work{0, 0, -1};
    const Work keys = KeyTileOf<kTileKeys>(params, work);
    Barrier& announced = shared.work_pipe.Claim(tile);
    shared.work[tile % 2] = work;
    if constexpr (kHasSequences) {
      shared.key_tiles[tile % 2] = keys;
      shared.first_rows[tile % 2] = FirstRowOf(params, keys.b);
    }
    announced.Arrive();
    if (work.rank < 0) return;

    const auto box = [&](const auto& map) {
      // Reading it again spares registers.
      const Work own = kHasSequences ? shared.key_tiles[tile % 2] : keys;
      return BoxOf(map, Sequence(params, own.b).Keys(own.h, own.rank * kTileKeys));
    };
    PrefetchTile<KeyTile>(box(params.key));
    PrefetchTile<KeyTile>(box(params.value));
    Epilogue(params, work).AwaitCleared();
    QueryWalk walk(params, kHasSequences ? shared.key_tiles[tile % 2] : keys);
    for (bool first = true;; first = false) {
      const bool more = SendStep(params, shared, walk.Next(), tile, use++);
      if (first) {
        Barrier& landed = shared.key_pipe.Claim(tile);
        landed.ArriveExpecting(2 * KeyTile::kBytes);
        LoadTile(shared.key, box(params.key), landed);
        LoadTile(shared.value, box(params.value), landed);
      }
      if (!more) break;
    }
  }
}

inline void RunEpilogue(const Params& params, Shared& shared, int warp) {
  for (unsigned tile = 0;; ++tile) {
    shared.work_pipe.Await(tile);
    const Work keys = shared.work[tile % 2];
    if (keys.rank < 0) return;
    const Epilogue epilogue(params, keys);
    epilogue.Clear(warp);
    epilogue.Convert(warp);
    shared.summed[tile % 2].Wait(tile / 2 % 2);
    shared.work_pipe.Release(tile);
    epilogue.Report();
  }
}

inline void AddToSums(const Params& params, float4* staging, long long row, int column,
                      const float (&share)[kSumColumns / 2], int turn) {
  if constexpr (kDeterministic) {
    params.query_sums.AddInOrder(row, column, share, turn);
  } else if constexpr (kStagesSums) {
    if (Lane() == 0) AwaitStoresRead();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSumColumns / 2; i += 4) {
      staging[i * 8 + Lane()] = {share[i], share[i + 1], share[i + 2], share[i + 3]};
    }
    FenceForAsyncUnits();
    __syncwarp();
    if (Lane() == 0) {
      AddFloats(params.query_sums.Fragment(row, column), staging, 16 * kSumColumns * sizeof(float));
      CommitStores();
    }
  } else {
    params.query_sums.Add(row, column, share);
  }
}

// The named barrier at which a warpgroup waits for all of a step's dS. The other only signals it,
// so the two can run half a step apart, and one's products hide the other's arithmetic.
inline int GradScoresBarrier(int group, unsigned use) { return 1 + group + use % 2 * 2; }

// `use` counts steps through all of the block's tiles.
inline void RunTile(const Params& params, const Captures& captures, Shared& shared, unsigned tile,
                    unsigned& use, int warp) {
  const Work& keys = OwnedKeys(shared, tile);
  const int group = warp / 4;
  const int group_key = kSharesKeys ? 0 : group * kWarpgroupRows;
  const int warp_key = group_key + warp % 4 * 16;
  const int own_column = kSharesKeys ? group * kOwnColumns : 0;
  const int sum_query = kSplitsQueries ? group * kWarpgroupRows : 0;
  const int sum_column = kSplitsQueries ? 0 : group * kSumColumns;
  const bool owns_keys = !kSharesKeys || group == 0;
  KeyRows rows(params, captures, keys.rank * kTileKeys + warp_key, owns_keys);

  float grad_key[kOwnColumns / 2] = {};
  float grad_value[kOwnColumns / 2] = {};
  shared.key_pipe.Await(tile);
  for (;; ++use) {
    const int stage = use % kStages;
    shared.pipe.Await(use);
    const Step step = shared.steps[stage];
    if (Uniform(step.first_query) < 0) break;

    float scores[kScoreCount];
    float gradients[kScoreCount];
    StartProduct<Element, (kHeadDim + 15) / 16>(scores, SumOverColumns(shared.key, group_key),
                                                SumOverColumns(shared.query[stage]), false);
    StartProduct<Element, (kValueDim + 15) / 16>(gradients, SumOverColumns(shared.value, group_key),
                                                 SumOverColumns(shared.grad_out[stage]), false);
    const FragmentMask mask = rows.Enter(step);
    const TileTerms terms = {shared.terms[stage], shared.shifts[stage], step.shifted != 0};
    if (!ScoreMod::kPresent && Uniform(terms.shifted)) {
      FinishProducts<0>(scores);
      terms.Shift(scores);
    }
    FinishProducts<0>(scores);
    Pin(gradients);
    const Derivatives derivatives = rows.Differentiate(scores, gradients, step, terms, mask);
    const unsigned* weights = derivatives.weights[0].pairs;
    const unsigned* grad_scores = derivatives.grad_scores[0].pairs;

    auto& all_grad_scores = shared.grad_scores[use % 2];
    if (owns_keys) {
#pragma unroll
      for (int query = 0; query < kTileQueries; query += 16) {
        StoreMatrices(all_grad_scores.Fragment(warp_key, query), grad_scores + query / 4);
      }
    }
    FenceForAsyncUnits();
    ArriveNamed(GradScoresBarrier(1 - group, use), kConsumerWarps * 32);
    StartProduct<Element, kTileQueries / 16>(grad_value, weights,
                                             SumOverRows(shared.grad_out[stage], own_column), true);
    StartProduct<Element, kTileQueries / 16>(grad_key, grad_scores,
                                             SumOverRows(shared.query[stage], own_column), true);
    SyncNamed(GradScoresBarrier(group, use), kConsumerWarps * 32);

    // A wide share of dQ does not fit in registers beside the operands of the dV and dK products.
    if constexpr (kSumColumns > 64) FinishProducts<0>(grad_key);
    float share[kSumColumns / 2];
    StartProduct<Element, kTileKeys / 16>(share, SumOverRows(all_grad_scores, sum_query),
                                          SumOverRows(shared.key, sum_column), false);
    FinishProducts<1>(grad_key);
    Pin(grad_value);
    shared.pipe.Release(use);
    FinishProducts<0>(share);
    const int query = step.first_query + sum_query + warp % 4 * 16;
    AddToSums(params, shared.shares[warp], RowOfStep(params, shared, tile, step, query), sum_column,
              share, step.turn);
  }
  shared.key_pipe.Release(tile);
  shared.pipe.Release(use++);

  rows.Finish();
  const int first_key = keys.rank * kTileKeys + warp_key;
  const auto own = [&] { return Sequence(params, keys.b).Keys(keys.h, first_key); };
  params.grad_key.StoreFragment(own(), own_column, grad_key, {params.scale, params.scale});
  params.grad_value.StoreFragment(own(), own_column, grad_value, {1, 1});
  if (Lane() == 0) AwaitStores();
  shared.summed[tile % 2].Arrive();
}

inline void RunConsumer(const Params& params, const Captures& captures, Shared& shared, int warp) {
  unsigned use = 0;
  for (unsigned tile = 0;; ++tile) {
    shared.work_pipe.Await(tile);
    if (Uniform(OwnedKeys(shared, tile).rank) < 0) return;
    RunTile(params, captures, shared, tile, use, warp);
    shared.work_pipe.Release(tile);
  }
}

extern "C" __global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    attention_backward(const __grid_constant__ Params params,
                       const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (threadIdx.x == 0) {
    shared.pipe.Init(kConsumerWarps * 32);
    shared.key_pipe.Init(kConsumerWarps * 32);
    shared.work_pipe.Init((kConsumerWarps + kEpilogueWarps) * 32);
    for (Barrier& barrier : shared.summed) barrier.Init(kConsumerWarps * 32);
    FenceForAsyncUnits();
  }
  __syncthreads();
  AwaitPreviousKernel();

  const int warp = WarpIndex();
  if (warp >= kConsumerWarps) {
    ShrinkRegisters<40>();
    if (warp > kConsumerWarps) {
      RunEpilogue(params, shared, warp - kConsumerWarps - 1);
    } else if (Lane() == 0) {
      RunProducer(params, shared);
    }
  } else {
    GrowRegisters<232>();
    RunConsumer(params, captures, shared, warp);
  }
}

}  // namespace kcd
