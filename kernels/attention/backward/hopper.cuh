// Attention's backward pass on Hopper.
//
// One block stays on each multiprocessor. It takes a tile of keys at a time, and keeps its dK and
// dV in registers. One thread copies in the tiles of queries that attend to it, and for each of
// those two math warpgroups compute
//
//   S' = K Q'    dP' = V dO'    P', dS' from both
//   dV += P' dO    dK += dS' Q    dQ = dS K
//
// Each has 64 keys of its own, and they meet only for dQ, which sums over all the keys: dS passes
// through shared memory, and each computes half. At a head dim past 128, 64 keys' gradients fill
// the registers of both, so they share those keys and take half of the columns each.
//
// Needs the generated Params, Captures, mods and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/chores.cuh"
#include "kernels/attention/backward/key_rows.cuh"
#include "kernels/device/tma.cuh"
#include "kernels/device/wgmma.cuh"

namespace kcd {

constexpr int kMathWarps = 8;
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
  // One warpgroup may write the next while the other still reads the last.
  SharedTile<kTileKeys, kTileQueries> grad_scores[2];
  // Each warp's share of dQ, on its way to the sums.
  float4 shares[kMathWarps][kStagesSums ? kSumColumns * 4 : 1];
  QueryTerms terms[kStages][kTileQueries / 2];
  float shifts[kStages][kTileQueries];
  Step steps[kStages];
  Pipe<kStages> pipe;
  // Announces tiles of keys to the math warps and to those with chores. A rank of -1 ends the work.
  Work work[2];
  Pipe<2> work_pipe;
  // Opens when all of a tile's shares of dQ have arrived in the sums.
  Barrier summed[2];
  Pipe<1> key_pipe;
};
static_assert(sizeof(Shared) == kSharedBytes);

// Returns false for the step that only says that there are no more.
inline bool SendStep(const Params& params, Shared& shared, Step step, unsigned use) {
  const int stage = use % kStages;
  const auto& sums = params.query_sums;
  const long long row = sums.Row(step.b, step.h, step.first_query);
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
  LoadTile(shared.query[stage], params.query, step.first_query, step.h, step.b, landed);
  LoadTile(shared.grad_out[stage], params.grad_out, step.first_query, step.h, step.b, landed);
  LoadBytes(shared.terms[stage], sums.terms + row / 2, sizeof shared.terms[0], landed);
  if (step.shifted) LoadBytes(shared.shifts[stage], sums.shifts + row, shift_bytes, landed);
  return true;
}

// It takes a tile while the math warps are at the last step of the one before.
inline void RunLoader(const Params& params, Shared& shared) {
  unsigned use = 0;
  for (unsigned tile = 0;; ++tile) {
    const unsigned ticket = atomicAdd(params.query_sums.tickets, 1);
    const Work keys = ticket < params.order.tiles ? params.order.At(ticket) : Work{0, 0, -1};
    Barrier& announced = shared.work_pipe.Claim(tile);
    shared.work[tile % 2] = keys;
    announced.Arrive();
    if (keys.rank < 0) return;

    PrefetchTile<KeyTile>(params.key, keys.rank * kTileKeys, keys.h, keys.b);
    PrefetchTile<KeyTile>(params.value, keys.rank * kTileKeys, keys.h, keys.b);
    Chores(params, keys).AwaitCleared();
    QueryWalk walk(params, keys);
    for (bool first = true;; first = false) {
      const bool more = SendStep(params, shared, walk.Next(), use++);
      if (first) {
        Barrier& landed = shared.key_pipe.Claim(tile);
        landed.ArriveExpecting(2 * KeyTile::kBytes);
        LoadTile(shared.key, params.key, keys.rank * kTileKeys, keys.h, keys.b, landed);
        LoadTile(shared.value, params.value, keys.rank * kTileKeys, keys.h, keys.b, landed);
      }
      if (!more) break;
    }
  }
}

inline void RunChores(const Params& params, Shared& shared, int warp) {
  for (unsigned tile = 0;; ++tile) {
    shared.work_pipe.Await(tile);
    const Work keys = shared.work[tile % 2];
    if (keys.rank < 0) return;
    const Chores chores(params, keys);
    chores.Clear(warp);
    chores.Convert(warp);
    shared.summed[tile % 2].Wait(tile / 2 % 2);
    shared.work_pipe.Release(tile);
    chores.Report();
  }
}

inline void AddToSums(const Params& params, float4* staging, long long row, int column,
                      const float (&share)[kSumColumns / 2], int turn) {
  if constexpr (kDeterministic) {
    params.query_sums.AddInTurn(row, column, share, turn);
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
inline int MeetingOf(int group, unsigned use) { return 1 + group + use % 2 * 2; }

// `use` counts steps through all of the block's tiles.
inline void RunTile(const Params& params, const Captures& captures, Shared& shared, unsigned tile,
                    unsigned& use, int warp) {
  const Work& keys = shared.work[tile % 2];
  const int group = warp / 4;
  const int group_key = kSharesKeys ? 0 : group * kWarpgroupRows;
  const int warp_key = group_key + warp % 4 * 16;
  const int own_column = kSharesKeys ? group * kOwnColumns : 0;
  const int sum_query = kSplitsQueries ? group * kWarpgroupRows : 0;
  const int sum_column = kSplitsQueries ? 0 : group * kSumColumns;
  const bool speaks_for_keys = !kSharesKeys || group == 0;
  KeyRows rows(params, captures, keys.rank * kTileKeys + warp_key, speaks_for_keys);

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
    if (speaks_for_keys) {
#pragma unroll
      for (int query = 0; query < kTileQueries; query += 16) {
        StoreMatrices(all_grad_scores.Fragment(warp_key, query), grad_scores + query / 4);
      }
    }
    FenceForAsyncUnits();
    ArriveNamed(MeetingOf(1 - group, use), kMathWarps * 32);
    StartProduct<Element, kTileQueries / 16>(grad_value, weights,
                                             SumOverRows(shared.grad_out[stage], own_column), true);
    StartProduct<Element, kTileQueries / 16>(grad_key, grad_scores,
                                             SumOverRows(shared.query[stage], own_column), true);
    SyncNamed(MeetingOf(group, use), kMathWarps * 32);

    // A wide share does not fit beside the operands of those two.
    if constexpr (kSumColumns > 64) FinishProducts<0>(grad_key);
    float share[kSumColumns / 2];
    StartProduct<Element, kTileKeys / 16>(share, SumOverRows(all_grad_scores, sum_query),
                                          SumOverRows(shared.key, sum_column), false);
    FinishProducts<1>(grad_key);
    Pin(grad_value);
    shared.pipe.Release(use);
    FinishProducts<0>(share);
    const int query = step.first_query + sum_query + warp % 4 * 16;
    AddToSums(params, shared.shares[warp], params.query_sums.Row(step.b, step.h, query), sum_column,
              share, step.turn);
  }
  shared.key_pipe.Release(tile);
  shared.pipe.Release(use++);

  rows.Finish();
  const int first_key = keys.rank * kTileKeys + warp_key;
  params.grad_key.StoreFragment(keys.b, keys.h, first_key, params.keys, own_column, grad_key,
                                {params.scale, params.scale});
  params.grad_value.StoreFragment(keys.b, keys.h, first_key, params.keys, own_column, grad_value,
                                  {1, 1});
  if (Lane() == 0) AwaitStores();
  shared.summed[tile % 2].Arrive();
}

inline void RunMath(const Params& params, const Captures& captures, Shared& shared, int warp) {
  unsigned use = 0;
  for (unsigned tile = 0;; ++tile) {
    shared.work_pipe.Await(tile);
    if (Uniform(shared.work[tile % 2].rank) < 0) return;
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
    shared.pipe.Init(kMathWarps * 32);
    shared.key_pipe.Init(kMathWarps * 32);
    shared.work_pipe.Init((kMathWarps + kChoreWarps) * 32);
    for (Barrier& barrier : shared.summed) barrier.Init(kMathWarps * 32);
    FenceForAsyncUnits();
  }
  __syncthreads();
  AwaitPreviousKernel();

  const int warp = WarpIndex();
  if (warp >= kMathWarps) {
    ShrinkRegisters<40>();
    if (warp > kMathWarps) {
      RunChores(params, shared, warp - kMathWarps - 1);
    } else if (Lane() == 0) {
      RunLoader(params, shared);
    }
  } else {
    GrowRegisters<232>();
    RunMath(params, captures, shared, warp);
  }
}

}  // namespace kcd
