// Attention's backward pass on any GPU from sm_80 on, for any dtype and layout.
//
// It computes what hopper.cuh does, with each warp owning 16 keys. Where their gradients would not
// fit one warp's registers, kSharers warps take a part of the columns each. The next tile of
// queries is copied during each step.
//
// Needs the generated Params, Captures, mods and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/key_rows.cuh"
#include "kernels/device/mma.cuh"

namespace kcd {

constexpr int kWarps = kThreads / 32;
constexpr int kKeyWarps = kTileKeys / 16;
constexpr int kSharers = kWarps / kKeyWarps;
constexpr int kOwnColumns = kDim / kSharers;

using KeyTile = SharedTile<kTileKeys, kDim, sizeof(Element)>;
using QueryTile = SharedTile<kTileQueries, kDim, sizeof(Element)>;

struct Shared {
  KeyTile key;
  KeyTile value;
  QueryTile query[2];
  QueryTile grad_out[2];
  SharedTile<kTileKeys, kTileQueries, sizeof(Element)> grad_scores;
  union {
    QueryTerms terms[2][kTileQueries / 2];
    unsigned ticket;
  };
};
static_assert(sizeof(Shared) == kSharedBytes);

inline void StartCopies(const Params& params, Shared& shared, const Step& step, int stage) {
  if (step.first_query >= 0) {
    const RowRange queries = Sequence(params, step.b).Queries(step.h, step.first_query);
    params.query.StartCopy<kThreads>(shared.query[stage], threadIdx.x, queries);
    params.grad_out.StartCopy<kThreads>(shared.grad_out[stage], threadIdx.x, queries);
    const auto& sums = params.query_sums;
    if (threadIdx.x < kTileQueries / 2) {
      StartChunkCopy(
          SharedAddress(shared.terms[stage] + threadIdx.x),
          sums.terms + RowOfSums(params, step.b, step.h, step.first_query) / 2 + threadIdx.x, true);
    }
  }
  CommitCopies();
}

// The warps share out dQ = dS K in pieces of 16 x kSumColumns.
inline void AddToSums(const Params& params, const Shared& shared, const Step& step, int key_tile,
                      int warp) {
  constexpr int kRowPieces = kTileQueries / 16;
#pragma unroll 1
  for (int piece = warp; piece < kRowPieces * (kDim / kSumColumns); piece += kWarps) {
    const int query = piece % kRowPieces * 16;
    const int column = piece / kRowPieces * kSumColumns;
    float share[1][kSumColumns / 2] = {};
    AddProduct<Element, kTf32, kTileKeys>(share, SumOverRows(shared.grad_scores, query),
                                          SumOverRows(shared.key, column));
    const long long row = RowOfSums(params, step.b, step.h, step.first_query + query);
    if constexpr (kSeesAllKeys) {
      StoreGradQuery(params, step, query, column, share[0]);
    } else if constexpr (kDeterministic) {
      params.query_sums.AddInOrder(row, column, share[0], TurnOf(params, step, key_tile));
    } else {
      params.query_sums.Add(row, column, share[0]);
    }
  }
}

// The whole block calls this to get its tile of keys. A deterministic block waits for lower tiles,
// so tiles are then handed out in the order in which blocks really start.
inline Work OwnedKeys(const Params& params, Shared& shared) {
  if constexpr (!kDeterministic) return params.order.At(blockIdx.x);
  if (threadIdx.x == 0) shared.ticket = atomicAdd(params.query_sums.tickets, 1);
  __syncthreads();
  const unsigned ticket = shared.ticket;
  // The ticket shares its memory with `terms`, which is written next.
  __syncthreads();
  return params.order.At(ticket);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_backward(const __grid_constant__ Params params,
                       const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  AwaitPreviousKernel();
  const KeyShare keys = KeyShareOf<kTileKeys>(params, OwnedKeys(params, shared));
  const int warp = WarpIndex();
  const int warp_key = warp % kKeyWarps * 16;
  const int own_column = kSharers == 1 ? 0 : warp / kKeyWarps * kOwnColumns;
  const int first_key = keys.tile * kTileKeys;

  const RowRange tile = Sequence(params, keys.b).Keys(keys.h, first_key);
  if (kHasSequences && tile.first >= tile.end) return;
  params.key.StartCopy<kThreads>(shared.key, threadIdx.x, tile);
  params.value.StartCopy<kThreads>(shared.value, threadIdx.x, tile);
  QueryWalk walk(params, keys);
  Step step = walk.Next();
  StartCopies(params, shared, step, 0);

  KeyRows rows(params, captures, first_key + warp_key, own_column == 0);
  float grad_key[1][kOwnColumns / 2] = {};
  float grad_value[1][kOwnColumns / 2] = {};
  for (int stage = 0; step.first_query >= 0; stage ^= 1) {
    AwaitCopies();
    __syncthreads();
    const Step next = walk.Next();
    StartCopies(params, shared, next, stage ^ 1);

    // The widest tiles leave no shared memory for the shifts.
    const auto& sums = params.query_sums;
    const long long row = RowOfSums(params, step.b, step.h, step.first_query);
    const TileTerms terms = {shared.terms[stage], sums.shifts + row,
                             sums.IsShifted<kTileQueries>(row)};
    const FragmentMask mask = rows.Enter(step);
    float scores[1][kScoreCount] = {};
    float gradients[1][kScoreCount] = {};
    AddProduct<Element, kTf32, kPaddedHeadDim, true>(scores, SumOverColumns(shared.key, warp_key),
                                                     SumOverColumns(shared.query[stage]));
    if (!ScoreMod::kPresent && terms.shifted) terms.Shift(scores[0]);
    AddProduct<Element, kTf32, kPaddedValueDim, true>(
        gradients, SumOverColumns(shared.value, warp_key), SumOverColumns(shared.grad_out[stage]));
    const auto [weights, grad_scores] = rows.Differentiate(scores[0], gradients[0], step, terms,
                                                           mask, NoTable(), [](const auto&) {});

    if (own_column == 0) grad_scores[0].Store(shared.grad_scores, warp_key);
    AddProduct<Element, kTf32, kTileQueries>(grad_value, weights,
                                             SumOverRows(shared.grad_out[stage], own_column));
    AddProduct<Element, kTf32, kTileQueries>(grad_key, grad_scores,
                                             SumOverRows(shared.query[stage], own_column));
    __syncthreads();
    AddToSums(params, shared, step, keys.tile, warp);
    step = next;
  }
  AwaitCopies();

  rows.Finish();
  if (HasParts(params)) {
    StoreKeyPart(params, keys, first_key + warp_key, own_column, grad_key[0]);
    StoreKeyPart(params, keys, first_key + warp_key, kKeyColumns + own_column, grad_value[0]);
    return;
  }
  const RowRange own = Sequence(params, keys.b).Keys(keys.h, first_key + warp_key);
  params.grad_key.StoreFragment(own, own_column, grad_key[0], {params.scale, params.scale});
  params.grad_value.StoreFragment(own, own_column, grad_value[0], {1, 1});
}

}  // namespace kcd
