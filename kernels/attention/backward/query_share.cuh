// A warpgroup's share of a step's dQ in Hopper's backward kernel, from the product to the sums.
//
// Needs the generated Params, Captures, mods and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/hopper_producer.cuh"

namespace kcd {

using Share = float[kSumColumns / 2];

// Each method is for the whole warpgroup. Two of those each take half of the columns:
// kSumColumns, and then kMoreColumns.
class QueryShare {
 public:
  QueryShare(const Params& params, Shared& shared, unsigned tile, int warp)
      : params_(params), shared_(shared), tile_(tile), warp_(warp) {}

  void Start(Share& share, unsigned use, bool add = false) {
    if constexpr (kOrdersStagedSums) count_seen_ = PeekCount(SemaphoreOf(use));
    Start(share, use, column(), add);
  }
  void Add(const Share& share, unsigned use) { Add<kStagesSums>(share, use, column()); }

  void AddMore(unsigned use) {
    float more[kMoreColumns != 0 ? kMoreColumns / 2 : 8];
    const int column = 2 * kSumColumns + half() * kMoreColumns;
    Start(more, use, column, false);
    FinishProducts<0>(more);
    Add<false>(more, use, column);
  }

  // Tells the epilogue warps that the tile's shares have arrived. Each of this warp's kLater newest
  // stores must be of something else.
  template <int kLater>
  void Report() {
    if (Lane() == 0 && (kOrdersStagedSums || Epilogue(params_, job().work).has_later())) {
      AwaitStores<kLater>();
      PassTurn();
    }
    shared_.summed[tile_ % 2].Arrive();
  }

 private:
  // A warp then passes on its turn in the step after, by when the share has arrived.
  static constexpr bool kOrdersStagedSums = kDeterministic && kStagesSums && !kSeesAllKeys;

  int first_query() const { return warp_ % 4 * 16; }
  unsigned* SemaphoreOf(unsigned use) const {
    const long long row = RowOfStep(params_, job(), shared_.steps[use % kStepSlots]);
    return params_.query_sums.Semaphore(row + first_query(), column() < kDim ? column() : 0);
  }
  void PassTurn() {
    if (kOrdersStagedSums && held_turn_ != nullptr) CountUpUnordered(held_turn_);
  }

  const Job& job() const { return shared_.jobs[tile_ % 2]; }
  int half() const { return kSumsApart ? 0 : warp_ / 4; }
  int column() const { return half() * kSumColumns; }

  template <int kCount>
  void Start(float (&share)[kCount], unsigned use, int column, bool add) const {
    StartProduct<Element, kTileKeys / 16>(share, SumOverRows(shared_.grad_scores[use % 2]),
                                          SumOverRows(shared_.key[tile_ % kKeyStages], column),
                                          add);
  }

  template <bool kStaged, int kCount>
  void Add(const float (&share)[kCount], unsigned use, int column) {
    const Step step = shared_.steps[use % kStepSlots];
    const int query = first_query();
    const long long row = RowOfStep(params_, job(), step) + query;
    const auto& sums = params_.query_sums;
    if (kDim < 2 * kSumColumns + 2 * kMoreColumns && column >= kDim) return;
    if constexpr (kSeesAllKeys) {
      StoreGradQuery(params_, step, query, column, share);
    } else if constexpr (kDeterministic && !kStaged) {
      sums.AddInOrder(row, column, share, step.turn);
    } else if constexpr (kStaged) {
      auto* staging = reinterpret_cast<float4*>(&shared_.staging[warp_]);
      if (Lane() == 0) {
        kOrdersStagedSums ? AwaitStores() : AwaitStoresRead();
        PassTurn();
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        staging[i * 8 + Lane()] = {share[i], share[i + 1], share[i + 2], share[i + 3]};
      }
      FenceForAsyncUnits();
      __syncwarp();
      if (Lane() == 0) {
        if constexpr (kOrdersStagedSums) {
          held_turn_ = sums.Semaphore(row, column);
          while (count_seen_ != step.turn) count_seen_ = PeekCount(held_turn_);
        }
        AddFloats(sums.Fragment(row, column), staging,
                  16 * min(2 * kCount, kDim - column) * sizeof(float));
        CommitStores();
      }
    } else {
      sums.Add(row, column, share);
    }
  }

  const Params& params_;
  Shared& shared_;
  unsigned tile_;
  int warp_;
  unsigned count_seen_ = 0;
  unsigned* held_turn_ = nullptr;
};

// With kSumsApart, the work of the warpgroup that computes all of dQ. Where a block takes all of a
// head's tiles of keys, the sums need no atomics: each lane keeps its own between tiles.
inline void RunSummer(const Params& params, Shared& shared, int warp) {
  unsigned use = 0;
  ForJobs(shared, [&](unsigned tile) {
    QueryShare own(params, shared, tile, warp);
    const int key_tile = Uniform(shared.jobs[tile % 2].keys.tile);
    const bool resumes = kSeesAllKeys && key_tile > 0;
    const bool suspends = kSeesAllKeys && (key_tile + 1) * kTileKeys < params.keys;
    shared.key_pipe.Await(tile);
    // Each of a head's tiles takes the same steps, in the same order.
    const auto& sums = params.query_sums;
    float4* kept =
        sums.Fragment((blockIdx.x * sums.strips_per_owner() + warp % 4) * 16LL, 0) + Lane();
    for (bool more = Uniform(shared.jobs[tile % 2].has_steps); more;
         ++use, kept += kTileQueries * kDim / 4) {
      alignas(16) Share share = {};
      auto* fours = reinterpret_cast<float4*>(share);
#pragma unroll
      for (int i = 0; resumes && i < kSumColumns / 8; ++i) fours[i] = __ldcg(kept + i * 32);
      shared.scores_pipe.Await(use);
      own.Start(share, use, kSeesAllKeys);
      more = !Uniform(shared.steps[use % kStepSlots].last);
      FinishProducts<0>(share);
      shared.scores_pipe.Release(use);
      if (!suspends) own.Add(share, use);
#pragma unroll
      for (int i = 0; suspends && i < kSumColumns / 8; ++i) __stcg(kept + i * 32, fours[i]);
    }
    shared.key_pipe.Release(tile);
    own.Report<0>();
  });
}

}  // namespace kcd
