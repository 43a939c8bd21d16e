// Decoding on Hopper, where the values are the first columns of wide keys.
//
// Up to 64 heads share each key, which makes the products cost as much as the reading. So this
// kernel shares out its work as decode.cuh does, but with wgmma, in fragments of 64 rows and runs
// of 64 keys. One tile in shared memory serves as both keys and values.
//
// The first warpgroup computes the scores and the softmax, and hands the weights to the second,
// which meanwhile loads the next keys. Each then adds the values into half of the output's columns.
// A block that has all of its rows' keys stores the result itself.
//
// Needs the generated Params, Captures, mods and constants (decode.cc).

#pragma once

#include "kernels/attention/forward/decode_parts.cuh"
#include "kernels/attention/forward/decode_runs.cuh"
#include "kernels/attention/forward/unseen_values.cuh"
#include "kernels/device/tma.cuh"
#include "kernels/device/wgmma.cuh"

namespace kcd {

constexpr int kOwnColumns = kValueDim / 2;

using KeyTile = SharedTile<kRunKeys, kPaddedHeadDim>;
using Output = float[kOwnColumns / 2];

struct Shared {
  SharedTile<kFragmentRows, kPaddedHeadDim> query;
  KeyTile key[2];
  // Each thread of the first warpgroup hands these to its twin in the second.
  uint4 weights[kRunKeys / 16][kWarpgroupThreads];
  float2 factors[kWarpgroupThreads];
  SeenKeys<kRunKeys> seen_keys;
  Pipe<2> key_pipe;
  Barrier weights_written;
  Barrier weights_read;
};
static_assert(sizeof(Shared) == kSharedBytes);

// Each method is for a whole warpgroup. Both groups go through the same runs.
template <class Runs>
class LatentWalk {
 public:
  LatentWalk(const Params& params, Shared& shared, const Share& share, Runs& runs)
      : params_(params),
        shared_(shared),
        share_(share),
        runs_(runs),
        begin_(Uniform(share.FirstRun(runs.count()))),
        end_(Uniform(share.FirstRun(runs.count(), 1))) {}

  void Weigh(QueryRows& rows, bool clears_unseen, Output& out) {
    for (int index = begin_; index < end_; ++index, ++use_) {
      KeyTile& keys = Landed();
      float scores[kRunKeys / 2];
      StartProduct<Element, kPaddedHeadDim / 16>(scores, SumOverColumns(shared_.query),
                                                 SumOverColumns(keys), false);
      const Run run = runs_.At(index);
      const int end_key = rows.sequence().keys();
      const bool masked = Uniform(run.partial || run.first_key + kRunKeys > end_key);
      FragmentMask mask;
      if (masked) mask = rows.Mask<kRunKeys>(run.first_key, end_key, {~0U, run.partial ? ~0U : 0});
      FinishProducts<0>(scores);
      rows.ModifyAndMask(scores, run.first_key, masked, mask);
      float rescale[2] = {1, 1};
      const bool must_rescale = rows.softmax().Weigh(scores, rescale);
      alignas(16) unsigned weights[kRunKeys / 4];
      PackFragment<Element>(scores, weights);
      if (kHidesKeys && clears_unseen) ClearUnseen(rows, scores, keys);

      shared_.weights_read.Wait(~use_ & 1);
#pragma unroll
      for (int i = 0; i < kRunKeys / 16; ++i) {
        shared_.weights[i][Twin()] = reinterpret_cast<const uint4*>(weights)[i];
      }
      shared_.factors[Twin()] = {rescale[0], rescale[1]};
      shared_.weights_written.Arrive();
      AddValues(out, must_rescale, rescale, weights, keys, 0);
      shared_.key_pipe.Release(use_);
    }
  }

  void Follow(Output& out) {
    for (int ahead = 0; ahead < 2 && begin_ + ahead < end_; ++ahead) {
      Load(begin_ + ahead, use_ + ahead);
    }
    for (int index = begin_; index < end_; ++index, ++use_) {
      const KeyTile& keys = Landed();
      shared_.weights_written.Wait(use_ & 1);
      alignas(16) unsigned weights[kRunKeys / 4];
#pragma unroll
      for (int i = 0; i < kRunKeys / 16; ++i) {
        reinterpret_cast<uint4*>(weights)[i] = shared_.weights[i][Twin()];
      }
      const float2 rescale = shared_.factors[Twin()];
      shared_.weights_read.Arrive();
      const bool must_rescale = __any_sync(kAllLanes, rescale.x != 1 || rescale.y != 1);
      AddValues(out, must_rescale, {rescale.x, rescale.y}, weights, keys, kOwnColumns);
      shared_.key_pipe.Release(use_);
      if (index + 2 < end_) Load(index + 2, use_ + 2);
    }
  }

 private:
  static int Twin() { return threadIdx.x % kWarpgroupThreads; }

  KeyTile& Landed() {
    shared_.key_pipe.Await(use_);
    return shared_.key[use_ % 2];
  }

  // The lanes of one warp take a box each.
  void Load(int index, unsigned use) {
    if (Twin() >= 32) return;
    const int row = Lane() * kBoxKeys;
    const int key_h = share_.first_head / params_.heads_per_key_head;
    const int first_key = runs_.At(index).first_key + row % kRunKeys;
    const Box box = BoxOf(params_.key, Sequence(params_, share_.b).Keys(key_h, first_key));
    Barrier& landed = shared_.key_pipe.Claim(use);
    if (Lane() == 0) landed.ArriveExpecting(KeyTile::kBytes);
    __syncwarp();
    if (row < kRunKeys) LoadTile(shared_.key[use % 2], box, landed, row);
    __syncwarp();
  }

  void ClearUnseen(const QueryRows& rows, const float (&weights)[kRunKeys / 2], KeyTile& keys) {
    shared_.seen_keys.Note(rows, weights);
    SyncNamed(1, kWarpgroupThreads);
    shared_.seen_keys.ClearOthers<kWarpgroupThreads>(keys, Twin());
    FenceForAsyncUnits();
    SyncNamed(1, kWarpgroupThreads);
  }

  static void AddValues(Output& out, bool must_rescale, const float (&rescale)[2],
                        const unsigned (&weights)[kRunKeys / 4], const KeyTile& keys, int column) {
    if (must_rescale) {
      ScaleRows(out, rescale);
      ClearFadedRows(out, rescale);
    }
    StartProduct<Element, kRunKeys / 16>(out, weights, SumOverRows(keys, column), true);
    FinishProducts<0>(out);
  }

  const Params& params_;
  Shared& shared_;
  const Share& share_;
  Runs& runs_;
  int begin_;
  int end_;
  unsigned use_ = 0;
};

// For the whole block. Only the first warpgroup's `rows` have a softmax.
inline void StoreResult(const Params& params, Shared& shared, int group, QueryRows& rows,
                        const Output& out) {
  float2& shared_factors = shared.factors[threadIdx.x % kWarpgroupThreads];
  if (group == 0) {
    float factors[2];
    rows.Finish(factors);
    shared_factors = {factors[0], factors[1]};
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    Element* row = params.out.Row(rows.sequence().Queries(rows.h(r), rows.query(r)));
    params.out.StoreFragmentRow(rows.exists(r) ? row : nullptr, group * kOwnColumns, out, r,
                                r == 0 ? shared_factors.x : shared_factors.y);
  }
}

inline void StoreParts(const Params& params, const Share& share, int group, QueryRows& rows,
                       const Output& out) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const RowSummary summary = rows.Summarise(r);
    if (!rows.exists(r)) continue;
    const long long part =
        PartsOfRow(params, share.b, rows.h(r), rows.query(r)).first + share.split;
    if (group == 0 && Lane() % 4 == 0) params.summaries[part] = summary;
    float* sums = params.sums + part * kValueDim + group * kOwnColumns;
#pragma unroll
    for (int i = 2 * r; i < kOwnColumns / 2; i += 4) {
      *reinterpret_cast<float2*>(sums + FragmentColumn(i)) = {out[i], out[i + 1]};
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_decode(const __grid_constant__ Params params,
                     const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const Share share = OwnShare(params);
  if (kHasSequences && share.splits == 0) return;
  const Sequence sequence(params, share.b);
  share.StartQueryCopy(params, sequence, shared.query);
  CommitCopies();
  if (threadIdx.x == 0) {
    shared.key_pipe.Init(kThreads);
    shared.weights_written.Init(kWarpgroupThreads);
    shared.weights_read.Init(kWarpgroupThreads);
  }
  AwaitPreviousKernel();
  StartNextKernel();
  auto runs = RunsOf(params, sequence, share.b, share.first_head);
  LatentWalk walk(params, shared, share, runs);
  AwaitCopies();
  FenceForAsyncUnits();
  __syncthreads();

  const int warp = WarpIndex();
  const int group = warp / 4;
  QueryRows rows(params, captures);
  Output out;
  int again = 0;
  do {
    share.StartRows(params, warp % 4 * 16, rows);
    Clear(out);
    if (group == 0) {
      walk.Weigh(rows, again, out);
    } else {
      walk.Follow(out);
    }
    if (kHidesKeys && !again) shared.seen_keys.Forget<kThreads>(threadIdx.x);
    again = __syncthreads_or(kHidesKeys && MayBeNonFinite(out, rows.exists(0) & !again));
  } while (kHidesKeys && again);
  if (runs.damaged()) {
    if (params.fault_code != 0) *captures.fault = params.fault_code;
    rows.Poison();
  }

  if (share.splits == 1) {
    StoreResult(params, shared, group, rows, out);
  } else {
    StoreParts(params, share, group, rows, out);
  }
}

}  // namespace kcd
