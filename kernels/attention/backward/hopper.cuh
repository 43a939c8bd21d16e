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
// keys: dS goes through shared memory, and each computes half. At the widest head dims, 64 keys'
// gradients fill the registers of both, so they share those keys and take half of the columns each.
//
// At narrow head dims, the products are too short to hide that meeting. With kSumsApart, a third
// warpgroup then computes all of dQ, and the consumers never wait for each other.
//
// At wide head dims, shared memory's bandwidth is the limit, and the order of the products matters
// little. A step's dQ goes to the sums while its dK runs.
//
// Three more forms follow the registers that there are:
//
//   kWeighsFirst    P' is computed while dP' runs, and dS' while dV does.
//   kHoldsKeys      K and V stay in registers, which halves what S' and dP' read of shared memory.
//   kRoundsWeights  There is no room for S' beside dP', so that waits until P' is packed.
//
// Needs the generated Params, Captures, mods and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/query_share.cuh"

namespace kcd {

constexpr int kSharers = kTileKeys == kWarpgroupRows ? 2 : 1;
constexpr int kOwnKeyColumns = kKeyColumns / kSharers;
constexpr int kOwnValueColumns = kValueColumns / kSharers;
constexpr int kKeySteps = kPaddedHeadDim / 16;
constexpr int kValueSteps = kPaddedValueDim / 16;

// One consumer warp's work on a tile of keys. `use` counts steps through all of the block's tiles.
class Consumer {
 public:
  Consumer(const Params& params, const Captures& captures, Shared& shared, unsigned tile, int warp)
      : params_(params),
        shared_(shared),
        job_(shared.jobs[tile % 2]),
        keys_(shared.key[tile % kKeyStages]),
        tile_(tile),
        warp_(warp),
        share_(params, shared, tile, warp),
        rows_(params, captures, first_key(), owns_keys()) {}

  void Run(unsigned& use) {
    shared_.key_pipe.Await(tile_);
    const bool has_steps = Uniform(job_.has_steps);
    if (kHoldsKeys || !has_steps) shared_.value_pipe.Await(tile_);
    if constexpr (kHoldsKeys) {
#pragma unroll
      for (int i = 0; i < kKeySteps; ++i)
        LoadMatrices(keys_.Fragment(warp_key(), 16 * i), held_keys_ + 4 * i);
#pragma unroll
      for (int i = 0; i < kValueSteps; ++i) {
        LoadMatrices(shared_.value.Fragment(warp_key(), 16 * i), held_values_ + 4 * i);
      }
    }
    if (has_steps) {
      // Or else ptxas computes the descriptors in every lane.
      use = Uniform(use);
      for (bool is_first = true; RunStep(use++, is_first);) is_first = false;
      FinishProducts<0>(grad_key_);
      Pin(grad_value_);
      shared_.pipe.Release(use - 1);
    } else {
      shared_.value_pipe.Release(tile_);
    }
    shared_.key_pipe.Release(tile_);
    rows_.Finish();
    StoreGradients();
    constexpr int kTurns =
        (kOwnKeyColumns - 1) / kStagingColumns + (kOwnValueColumns - 1) / kStagingColumns + 2;
    if constexpr (!kSumsApart) HasParts(params_) ? share_.Report<0>() : share_.Report<kTurns>();
  }

 private:
  int group() const { return warp_ / 4; }
  int group_key() const { return kSharers == 1 ? group() * kWarpgroupRows : 0; }
  int warp_key() const { return group_key() + warp_ % 4 * 16; }
  int first_key() const { return job_.keys.tile * kTileKeys + warp_key(); }
  int sharer() const { return kSharers == 1 ? 0 : group(); }
  bool owns_keys() const { return sharer() == 0; }

  template <int kSteps, class Own, class Tile>
  void StartScores(float (&to)[kScoreCount], const unsigned* held, const Own& own,
                   const Tile& tile) {
    if constexpr (kHoldsKeys) {
      StartProduct<Element, kSteps>(to, held, SumOverColumns(tile), false);
    } else {
      StartProduct<Element, kSteps>(to, SumOverColumns(own, group_key()), SumOverColumns(tile),
                                    false);
    }
  }

  // Adds to the warpgroup's columns of dK or dV.
  template <int kCount, class Tile>
  void StartGradient(float (&to)[kCount], const RegisterOperand<Element, kTileQueries>& left,
                     const Tile& tile) {
    StartProduct<Element, kTileQueries / 16>(to, left.pairs,
                                             SumOverRows(tile, sharer() * 2 * kCount), true);
  }

  // Returns whether another step follows. It leaves its dK running, and its stage in use.
  bool RunStep(unsigned use, bool is_first) {
    const int stage = use % kStages;
    const GradOutTile& grad_out = shared_.grad_out[stage];
    shared_.pipe.Await(use);
    // Once products run, a load from shared memory waits for hundreds of cycles.
    const Step step = shared_.steps[use % kStepSlots];
    const bool is_last = Uniform(step.last);
    const TileTerms terms = {shared_.terms[stage], shared_.shifts[stage],
                             Uniform(step.shifted) != 0};
    FinishProducts<0>();
    if (!is_first) shared_.pipe.Release(use - 1);

    float scores[kScoreCount];
    float gradients[kScoreCount];
    const auto start_gradients = [&] {
      if (!kHoldsKeys && is_first) shared_.value_pipe.Await(tile_);
      StartScores<kValueSteps>(gradients, held_values_, shared_.value, grad_out);
    };
    StartScores<kKeySteps>(scores, held_keys_, keys_, shared_.query[stage]);
    if constexpr (!kRoundsWeights) start_gradients();
    const FragmentMask mask = rows_.Enter(step);
    const auto table = shared_.table.Read<true>(stage, warp_key());
    FinishProducts<kWeighsFirst && !kRoundsWeights ? 1 : 0>(scores);
    if constexpr (!kWeighsFirst) Pin(gradients);
    if (!ScoreMod::kPresent && terms.shifted) terms.Shift(scores);
    const auto [weights, grad_scores] =
        rows_.Differentiate(scores, gradients, step, terms, mask, table, [&](const auto& weights) {
          if constexpr (kRoundsWeights) start_gradients();
          StartGradient(grad_value_, weights, grad_out);
          FinishProducts<1>(gradients);
        });
    if (is_last) shared_.value_pipe.Release(tile_);

    Barrier* const written = kSumsApart ? &shared_.scores_pipe.Claim(use) : nullptr;
    if (owns_keys()) {
#pragma unroll
      for (int query = 0; query < kTileQueries; query += 16) {
        StoreMatrices(shared_.grad_scores[use % 2].Fragment(warp_key(), query),
                      grad_scores[0].pairs + query / 4);
      }
    }
    // A wide share of dQ does not fit in registers beside the operands of dV and dK.
    constexpr bool kIsWide = kSumColumns > 64 || kRoundsWeights;
    if constexpr (!kWeighsFirst) StartGradient(grad_value_, weights[0], grad_out);
    if constexpr (kSumsApart || kIsWide)
      StartGradient(grad_key_, grad_scores[0], shared_.query[stage]);
    FenceForAsyncUnits();
    if constexpr (kSumsApart) {
      written->Arrive();
    } else {
      SyncNamed(1, kConsumerWarps * 32);
      if constexpr (kIsWide) FinishProducts<0>();
      Share share;
      share_.Start(share, use);
      if constexpr (!kIsWide) StartGradient(grad_key_, grad_scores[0], shared_.query[stage]);
      FinishProducts<kIsWide ? 0 : 1>(share);
      share_.Add(share, use);
      if constexpr (kMoreColumns != 0) share_.AddMore(use);
    }
    return !is_last;
  }

  void StoreGradients() {
    const KeyShare keys = job_.keys;
    const int key_column = sharer() * kOwnKeyColumns;
    const int value_column = sharer() * kOwnValueColumns;
    if (HasParts(params_)) {
      StoreKeyPart(params_, keys, first_key(), key_column, grad_key_);
      StoreKeyPart(params_, keys, first_key(), kKeyColumns + value_column, grad_value_);
      return;
    }
    const RowRange rows = Sequence(params_, keys.b).Keys(keys.h, first_key());
    Staging& staging = shared_.staging[warp_];
    StoreThrough<kOwnValueColumns>(staging, params_.grad_value, rows, value_column, [&](int i) {
      return Pack<Element>(grad_value_[2 * i], grad_value_[2 * i + 1]);
    });
    StoreThrough<kOwnKeyColumns>(staging, params_.grad_key, rows, key_column, [&](int i) {
      const float scale = params_.scale;
      // As in StoreFragment, a scale of 0 gives zeros even from NaN.
      return Pack<Element>(grad_key_[2 * i] * scale, grad_key_[2 * i + 1] * scale) &
             (scale == 0 ? 0 : ~0U);
    });
  }

  const Params& params_;
  Shared& shared_;
  const Job& job_;
  const KeyTile& keys_;
  unsigned tile_;
  int warp_;
  QueryShare share_;
  KeyRows rows_;
  float grad_key_[kOwnKeyColumns / 2] = {};
  float grad_value_[kOwnValueColumns / 2] = {};
  // Unused without kHoldsKeys.
  unsigned held_keys_[4 * kKeySteps] = {};
  unsigned held_values_[4 * kValueSteps] = {};
};

// With the fewest, the producer spills a few words, but it has the time.
constexpr int kProducerRegisters = kRoundsWeights ? 24 : 40;
constexpr int kSummerRegisters = 72;
constexpr int kConsumerRegisters =
    ((kSumsApart ? 512 - kSummerRegisters : 504) - kProducerRegisters) / 2;

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_backward(const __grid_constant__ Params params,
                       const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (threadIdx.x == 0) {
    PrefetchMaps(params.query, params.key, params.value, params.grad_out, params.grad_key,
                 params.grad_value);
    shared.pipe.Init(kConsumerWarps * 32);
    shared.key_pipe.Init(kWorkingWarps * 32);
    shared.value_pipe.Init(kConsumerWarps * 32);
    shared.scores_pipe.Init(kSummingWarps * 32, kConsumerWarps * 32);
    shared.job_pipe.Init((kWorkingWarps + kEpilogueWarps) * 32);
    for (Barrier& barrier : shared.summed) barrier.Init(kSummingWarps * 32);
    FenceForAsyncUnits();
  }
  __syncthreads();
  OverlapLaunches();

  const int warp = WarpIndex();
  if (warp >= kWorkingWarps) {
    ShrinkRegisters<kProducerRegisters>();
    if (warp > kWorkingWarps) {
      RunEpilogue(params, shared, warp - kWorkingWarps - 1);
    } else if (Lane() == 0) {
      RunProducer(params, captures, shared);
    }
    return;
  }
  if (kSumsApart && warp >= kConsumerWarps) {
    ShrinkRegisters<kSummerRegisters>();
    RunSummer(params, shared, warp);
  } else {
    GrowRegisters<kConsumerRegisters>();
    unsigned use = 0;
    ForJobs(shared,
            [&](unsigned tile) { Consumer(params, captures, shared, tile, warp).Run(use); });
  }
  if (Lane() == 0) AwaitStoresRead();
}

}  // namespace kcd
