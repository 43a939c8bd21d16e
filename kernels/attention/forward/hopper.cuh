// Attention's forward pass on Hopper.
//
// One persistent block runs on each multiprocessor. One producer thread chooses tiles of queries
// and copies their operands to shared memory. Each consumer warpgroup owns 64 of a tile's rows, and
// runs one loop of steps, each over one tile of keys:
//
//   start  S = Q K'       for this step
//   start  O += P V       for the step before
//   P = softmax(mods(S))  while the second product runs
//
// The loop does not stop between tiles of queries: a tile's last product, and its output, belong to
// the next tile's first step. So the tensor cores never drain, and the body is compiled once.
// The warpgroups ping-pong, which keeps one's softmax beside another's products.
//
// Where tiles are too few to fill the GPU, kSplitsKeys shares each one's keys among several blocks,
// whose results combine.cuh joins. Where queries are too few to fill a tile, kPacksHeads fills it
// from the heads that share their keys.
//
// Past a head dim of 256 there is room for only 64 queries. With kSplitsValues, both warpgroups
// then compute their scores, and each keeps half of the output's columns.
//
// Q K' may be a float8 product, but P V never is. That product cuts each term to about 13 bits of
// the running sum, so values that share a sign lose 4% over 2,048 keys.
//
// Needs the generated Params, Captures, mods and constants (hopper.cc).

#pragma once

#include "kernels/attention/forward/hopper_producer.cuh"
#include "kernels/attention/forward/parts.cuh"

namespace kcd {

constexpr int kKeySteps = (kKeyColumns + 15) / 16;
constexpr int kOutCount = kOwnColumns / 2;
// How many of a warpgroup's columns may exist.
constexpr int kStoredColumns = kSplitsValues ? kOwnColumns : kValueDim;

// Ping-pong scheduling: the consumer warpgroups start their products one after another, each
// between an Acquire and a Release.
class PingPong {
 public:
  explicit PingPong(int group) : group_(group) {
    if (group == kConsumerGroups - 1) Release();
  }
  ~PingPong() {
    if (group_ == 0) Acquire();
  }

  void Acquire() const { SyncNamed(1 + group_, 2 * kWarpgroupThreads); }
  void Release() const {
    ArriveNamed(group_ == kConsumerGroups - 1 ? 1 : 2 + group_, 2 * kWarpgroupThreads);
  }

 private:
  int group_;
};

// What the epilogue needs of a warp's rows, kept while their last product runs.
struct FinishedRows {
  float factor[2];
  // This lane's first query. In lane 0 it is the warp's first.
  int query;
  int b;
  int h;
  int split;
};

// Ends the softmax of a warp's rows. With kSplitsKeys, it is the split's.
template <class P>
FinishedRows FinishRows(const P& params, QueryRows& rows, int split) {
  FinishedRows finished = {{}, rows.query(0), rows.b(), rows.h(0), split};
  if constexpr (kSplitsKeys) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowSummary summary = rows.Summarise(r);
      finished.factor[r] = summary.sum == 0 ? 0 : rows.OutputScale();
      if (!rows.exists(r) || Lane() % 4 != 0) continue;
      params.summaries[PartsOfRow(params, rows.b(), rows.h(r), rows.query(r)).first + split] =
          summary;
    }
  } else {
    rows.Finish(finished.factor);
  }
  return finished;
}

// The epilogue: stores a warp's rows. `out` must already be multiplied by their factors.
template <class P>
void StoreOutput(const P& params, OutTile& tile, const FinishedRows& rows, int own_column,
                 const float (&out)[kOutCount]) {
  if constexpr (kSplitsKeys) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (rows.query + 8 * r >= params.queries) continue;
      const long long part =
          PartsOfRow(params, rows.b, rows.h, rows.query + 8 * r).first + rows.split;
      float* to = params.sums + part * kPaddedValueDim;
#pragma unroll
      for (int i = 2 * r; i < kOutCount; i += 4) {
        *reinterpret_cast<float2*>(to + FragmentColumn(i)) = {out[i], out[i + 1]};
      }
    }
  } else {
    const RowRange place = Sequence(params, rows.b).Queries(rows.h, rows.query);
    StoreThrough<kStoredColumns>(tile, params.out, place, own_column, [&](int i) {
      // A row with no key may have summed stale memory. Choosing between Pack and 0 would branch.
      return Pack<Element>(out[2 * i], out[2 * i + 1]) & (rows.factor[i % 2] == 0 ? 0 : ~0U);
    });
  }
}

// Whether a step with the flag kFlush is the block's last, which it is unless tiles are to be
// recomputed.
inline bool IsEnd(Recompute& recompute, unsigned flags) {
  if (!kHidesKeys || flags & Step::kFinal) return true;
  recompute.flushed.Wait(0);
  return Uniform(recompute.needed) == 0;
}

inline void RunConsumer(const Params& params, const Captures& captures, Shared& shared, int warp) {
  const int group = warp / 4;
  const int group_row = kSplitsValues ? 0 : group * kWarpgroupRows;
  const int warp_row = (kSplitsValues ? warp % 4 : warp) * 16;
  const int own_column = kSplitsValues ? group * kOwnColumns : 0;
  const PingPong ping_pong(group);
  Recompute& recompute = shared.recompute;
  QueryRows rows(params, captures);
  rows.Start(0, 0, params.queries);

  float scores[kTileKeys / 2];
  unsigned weights[kTileKeys / 4] = {};
  // Were this left undefined, NVRTC 12.4 would serialise the products.
  float out[kOutCount] = {};
  // Unused without kHoldsQueries.
  unsigned queries[4 * kKeySteps] = {};

  unsigned tiles_done = 0;
  int split = 0;
  bool starts_tile = true;
  bool has_output = false;
  for (unsigned use = 0;; ++use) {
    const int stage = use % kStages;
    const QueryTile& query_tile = shared.query[tiles_done % kQueryStages];
    shared.key_pipe.Await(use);
    if (starts_tile && !(Uniform(shared.steps[stage].key_and_flags) & Step::kFlush)) {
      shared.query_pipe.Await(tiles_done);
      if constexpr (kHoldsQueries) {
#pragma unroll
        for (int i = 0; i < kKeySteps; ++i) {
          LoadMatrices(query_tile.Fragment(warp_row, 16 * i), queries + 4 * i);
        }
      }
    }

    ping_pong.Acquire();
    if constexpr (kHoldsQueries) {
      StartProduct<KeyElement, kKeySteps>(scores, queries, SumOverColumns(shared.key[stage]),
                                          false);
    } else {
      StartProduct<KeyElement, kKeySteps>(scores, SumOverColumns(query_tile, group_row),
                                          SumOverColumns(shared.key[stage]), false);
    }
    shared.value_pipe.Await(use);
    StartProduct<Element, kTileKeys / 16>(out, weights,
                                          SumOverRows(shared.value[stage], own_column), has_output);
    ping_pong.Release();

    // The step is read here so that the products hide the load's latency.
    const Step step = shared.steps[stage];
    const unsigned flags = Uniform(step.key_and_flags);
    FinishedRows finished;
    if (starts_tile) {
      finished = FinishRows(params, rows, split);
      const Strip strip = StripAt(params, step.h, step.first_row + warp_row);
      rows.Start(step.b / SplitsOf(params), strip.h, strip.first_query);
      split = step.b % SplitsOf(params);
    }
    const auto table = shared.table.Read<false>(stage, warp_row);
    const int first_key = Step::FirstKeyIn(flags);
    FragmentMask mask;
    if (flags & Step::kMasked) {
      mask = rows.Mask<kTileKeys>(first_key, flags & Step::kBlank ? 0 : rows.sequence().keys(),
                                  flags & Step::kPartial);
      if (kMapped && flags & Step::kFaulty) rows.Poison();
    }

    FinishProducts<1>(scores);
    shared.key_pipe.Release(use);
    if (flags & Step::kLast) shared.query_pipe.Release(tiles_done++);
    rows.ModifyAndMask(scores, first_key, flags & Step::kMasked, mask, table);
    float rescale[2];
    const bool clears = kHidesKeys && flags & Step::kClears;
    const bool must_rescale = rows.softmax().Weigh(scores, rescale, clears);
    rows.Drop(scores, first_key);

    Pin(scores);
    FinishProducts<0>(out);
    shared.value_pipe.Release(use);
    PackFragment<Element>(scores, weights);
    // All that is rare comes last and under one branch, which leaves the exponentials in one block
    // with the arithmetic that hides them.
    if (starts_tile || must_rescale) {
      ScaleRows(out, {starts_tile ? finished.factor[0] : rescale[0],
                      starts_tile ? finished.factor[1] : rescale[1]});
      if (starts_tile) {
        // Rows with no key may have summed stale memory, and are not stored as they are.
        const bool counts = (finished.query < Sequence(params, finished.b).queries()) &
                            ((finished.factor[0] != 0) | (finished.factor[1] != 0));
        if (kHidesKeys && MayBeNonFinite(out, counts)) recompute.needed = true;
        if (kHidesKeys && flags & Step::kFlush) recompute.flushed.Arrive();
        StoreOutput(params, shared.out[warp], finished, own_column, out);
      }
      if (clears) {
        recompute.seen_keys.Note(rows,
                                 [&](int i) { return weights[i / 2] & 0xffffU << i % 2 * 16; });
        recompute.keys_noted.Arrive();
        ClearFadedRows(out, rescale);
        // A recomputed tile is stored twice, and the first store must not land after the second.
        AwaitStores();
      }
      if (flags & Step::kFlush && IsEnd(recompute, flags)) break;
    }
    has_output = !starts_tile;
    starts_tile = flags & (Step::kLast | Step::kFlush);
  }
  if (Lane() == 0) AwaitStoresRead();
}

extern "C" __global__ void __launch_bounds__((kConsumerGroups + 1) * kWarpgroupThreads, 1)
    attention_forward(const __grid_constant__ Params params,
                      const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (threadIdx.x == 0) {
    shared.query_pipe.Init(kConsumerWarps * 32);
    shared.key_pipe.Init(kConsumerWarps * 32);
    shared.value_pipe.Init(kConsumerWarps * 32);
    if (kHidesKeys) shared.recompute.Init();
    if (kPageKeys != 0) {
      shared.key_loader.Init();
      shared.value_loader.Init();
    }
    FenceForAsyncUnits();
  }
  __syncthreads();

  const int warp = WarpIndex();
  if (warp >= kConsumerWarps) {
    ShrinkRegisters<kProducerRegisters>();
    if (warp == kConsumerWarps && Lane() == 0) Producer(params, captures, shared).Run();
    if constexpr (kPageKeys != 0) {
      if (warp == kConsumerWarps + 1) shared.key_loader.Run(params, params.key, shared.key);
      if (warp == kConsumerWarps + 2) shared.value_loader.Run(params, params.value, shared.value);
    }
  } else {
    GrowRegisters<kConsumerRegisters>();
    RunConsumer(params, captures, shared, warp);
  }
}

}  // namespace kcd
