// Attention's forward pass on Hopper.
//
// One block stays on each multiprocessor. One thread of it chooses tiles of queries and copies
// their operands to shared memory. Each math warpgroup owns 64 of a tile's rows, and runs one loop
// of steps, each over one tile of keys:
//
//   start  S = Q K'       for this step
//   start  O += P V       for the step before
//   P = softmax(mods(S))  while the second product runs
//
// The loop does not stop between tiles of queries: a tile's last product, and its output, belong to
// the next tile's first step. So the tensor cores never drain, and the body is compiled once.
// The warpgroups start their products in turn, which keeps one's softmax beside another's products.
//
// Needs the generated Params, Captures, mods and constants (forward.cc).

#pragma once

#include "kernels/attention/forward/query_rows.cuh"
#include "kernels/attention/masking/tile_map.cuh"
#include "kernels/attention/work_order.cuh"
#include "kernels/device/tma.cuh"
#include "kernels/device/wgmma.cuh"

namespace kcd {

constexpr int kMathWarps = 4 * kMathGroups;
constexpr int kTileQueries = kWarpgroupRows * kMathGroups;
constexpr int kKeySteps = (kHeadDim + 15) / 16;

using QueryTile = SharedTile<kTileQueries, kHeadDim>;
using KeyTile = SharedTile<kTileKeys, kHeadDim>;
using ValueTile = SharedTile<kTileKeys, kValueDim>;
// A warp's rows, on their way out.
using OutTile = SharedTile<16, kOutColumns>;

constexpr int kOutCount = ValueTile::kPanels * kPanelColumns / 2;

// What the loader tells the math warps with each tile of keys.
struct alignas(16) Step {
  enum Flag {
    kMasked = 1,   // Some position is masked, or past the last key.
    kPartial = 2,  // The map calls the tile partial.
    kBlank = 4,    // Nothing was loaded, and every position is masked.
    kLast = 8,     // The next step belongs to another tile of queries.
    kEnd = 16,     // There is no more work. This step only finishes the one before.
    kFlags = 31,
  };

  // The first key, a multiple of 64, with the flags.
  int key_and_flags;
  int first_query;
  int b;
  int h;
};

struct Shared {
  QueryTile query[kQueryStages];
  KeyTile key[kStages];
  ValueTile value[kStages];
  OutTile out[kMathWarps];
  Step steps[kStages];
  Pipe<kQueryStages> query_pipe;
  Pipe<kStages> key_pipe;
  Pipe<kStages> value_pipe;
};
static_assert(sizeof(Shared) == kSharedBytes);

class Loader {
 public:
  Loader(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  void Run() {
    if constexpr (kMapped) AwaitPreviousKernel();
    unsigned tiles_done = 0;
    for (unsigned index = blockIdx.x; index < params_.order.tiles; index = NextIndex(index)) {
      LoadQueryTile(params_.order.At(index), tiles_done++);
    }
    Send({Step::kEnd | Step::kBlank | Step::kMasked, params_.queries, 0, 0}, {-1});
  }

 private:
  // Of a tile of keys, or of values. A blank step's `key` is negative.
  struct Place {
    int key;
    int h;
    int b;
  };

  // Without a mask all tiles cost the same, so there is nothing to balance.
  unsigned NextIndex(unsigned index) const {
    if constexpr (kMapped) index = atomicAdd(params_.work_counter, 1);
    return index + gridDim.x;
  }

  void LoadQueryTile(Work work, unsigned use) {
    const int tile = params_.order.tiles_per_head - 1 - work.rank;
    const int key_h = work.h / params_.heads_per_key_head;
    auto keys = TilesOfLine<kMapped>(params_.map, work.b, work.h, tile,
                                     (params_.keys + kTileKeys - 1) / kTileKeys);
    Visit visit = keys.Next();
    Load(shared_.query[use % kQueryStages], params_.query, tile * kTileQueries, work.h, work.b,
         shared_.query_pipe.Claim(use));
    do {
      const Visit next = keys.Next();
      const int key = visit.tile * kTileKeys;
      int word = key < 0 ? Step::kBlank | Step::kMasked : key;
      if (visit.partial) word |= Step::kPartial | Step::kMasked;
      if (key + kTileKeys > params_.keys) word |= Step::kMasked;
      if (next.tile < 0) word |= Step::kLast;
      Send({word, tile * kTileQueries, work.b, work.h},
           {key, key_h, work.b * params_.key_batch_step});
      visit = next;
    } while (visit.tile >= 0);
  }

  // Loads this step's keys, and the values of the step before.
  void Send(Step step, Place place) {
    const int stage = steps_sent_ % kStages;
    Barrier& keys_landed = shared_.key_pipe.Claim(steps_sent_);
    shared_.steps[stage] = step;
    LoadUnlessBlank(shared_.key[stage], params_.key, place, keys_landed);
    LoadUnlessBlank(shared_.value[stage], params_.value, previous_,
                    shared_.value_pipe.Claim(steps_sent_));
    previous_ = place;
    ++steps_sent_;
  }

  template <class Tile>
  static void LoadUnlessBlank(Tile& tile, const TensorMap& map, Place place, Barrier& landed) {
    if (place.key < 0) {
      landed.Arrive();
    } else {
      Load(tile, map, place.key, place.h, place.b, landed);
    }
  }

  template <class Tile>
  static void Load(Tile& tile, const TensorMap& map, int row, int h, int b, Barrier& landed) {
    landed.ArriveExpecting(Tile::kBytes);
    LoadTile(tile, map, row, h, b, landed);
  }

  const Params& params_;
  Shared& shared_;
  unsigned steps_sent_ = 0;
  Place previous_ = {-1};
};

// The order in which the math warpgroups start their products.
class Turns {
 public:
  explicit Turns(int group) : group_(group) {
    if (group == kMathGroups - 1) Pass();
  }
  ~Turns() {
    if (group_ == 0) Take();
  }

  void Take() const { SyncNamed(1 + group_, 2 * kWarpgroupThreads); }
  void Pass() const {
    ArriveNamed(group_ == kMathGroups - 1 ? 1 : 2 + group_, 2 * kWarpgroupThreads);
  }

 private:
  int group_;
};

// A warp's rows, when all is known of them but the last product.
struct FinishedRows {
  float factor[2];
  // This lane's first. In lane 0 it is the warp's.
  int query;
  int b;
  int h;
};

// `out` has been scaled.
inline void StoreOutput(const Params& params, OutTile& tile, const FinishedRows& rows,
                        const float (&out)[kOutCount]) {
#pragma unroll
  for (int first = 0; first < kValueDim; first += kOutColumns) {
    if (Lane() == 0) AwaitStoresRead();
    __syncwarp();
#pragma unroll
    for (int column = first; column < first + kOutColumns && column < kValueDim; column += 16) {
      unsigned pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = out + column / 2 + 2 * i;
        // A row with no key may have summed stale memory. Choosing between Pack and 0 would branch.
        pairs[i] = Pack<Element>(pair[0], pair[1]) & (rows.factor[i % 2] == 0 ? 0 : ~0U);
      }
      StoreMatrices(tile.Fragment(0, column - first), pairs);
    }
    FenceForAsyncUnits();
    __syncwarp();
    if (Lane() == 0 && rows.query < params.queries) {
#pragma unroll
      for (int column = 0; column < kOutColumns && first + column < kValueDim;
           column += kPanelColumns) {
        StoreBox(params.out, first + column, rows.query, rows.h, rows.b,
                 tile.Panel(column / kPanelColumns));
      }
      CommitStores();
    }
  }
}

inline void RunMath(const Params& params, const Captures& captures, Shared& shared, int warp) {
  const int group = warp / 4;
  const Turns turns(group);
  QueryRows rows(params, captures);
  rows.Start(0, 0, params.queries);

  float scores[kTileKeys / 2];
  unsigned weights[kTileKeys / 4] = {};
  // Were this left undefined, NVRTC 12.4 would serialise the products.
  float out[kOutCount] = {};
  // Unused without kHoldsQueries.
  unsigned queries[4 * kKeySteps] = {};

  unsigned tiles_done = 0;
  bool starts_tile = true;
  bool has_output = false;
  for (unsigned use = 0;; ++use) {
    const int stage = use % kStages;
    const QueryTile& query_tile = shared.query[tiles_done % kQueryStages];
    shared.key_pipe.Await(use);
    const Step step = shared.steps[stage];
    const int flags = Uniform(step.key_and_flags);
    if (starts_tile && !(flags & Step::kEnd)) {
      shared.query_pipe.Await(tiles_done);
      if constexpr (kHoldsQueries) {
#pragma unroll
        for (int i = 0; i < kKeySteps; ++i) {
          LoadMatrices(query_tile.Fragment(warp * 16, 16 * i), queries + 4 * i);
        }
      }
    }

    turns.Take();
    if constexpr (kHoldsQueries) {
      StartProduct<Element, kKeySteps>(scores, queries, SumOverColumns(shared.key[stage]), false);
    } else {
      StartProduct<Element, kKeySteps>(scores, SumOverColumns(query_tile, group * kWarpgroupRows),
                                       SumOverColumns(shared.key[stage]), false);
    }
    shared.value_pipe.Await(use);
    StartProduct<Element, kTileKeys / 16>(out, weights, SumOverRows(shared.value[stage]),
                                          has_output);
    turns.Pass();

    FinishedRows finished;
    if (starts_tile) {
      finished = {{rows.Finish(0), rows.Finish(1)}, rows.query(0), rows.b(), rows.h(0)};
      rows.Start(step.b, step.h, step.first_query + warp * 16);
    }
    const int first_key = flags & ~Step::kFlags;
    __builtin_assume(first_key >= 0 && first_key < 1 << 30);
    FragmentMask mask;
    if (flags & Step::kMasked) {
      mask = rows.Mask<kTileKeys>(first_key, flags & Step::kBlank ? 0 : params.keys,
                                  flags & Step::kPartial);
    }

    FinishProducts<1>(scores);
    shared.key_pipe.Release(use);
    if (flags & Step::kLast) shared.query_pipe.Release(tiles_done++);
    rows.ModifyAndMask(scores, first_key, flags & Step::kMasked, mask);
    float rescale[2];
    const bool must_rescale = rows.softmax().Weigh(scores, rescale);

    Pin(scores);
    FinishProducts<0>(out);
    shared.value_pipe.Release(use);
    PackFragment<Element>(scores, weights);
    if (starts_tile || must_rescale) {
      ScaleRows(out, {starts_tile ? finished.factor[0] : rescale[0],
                      starts_tile ? finished.factor[1] : rescale[1]});
      if (starts_tile) StoreOutput(params, shared.out[warp], finished, out);
      if (flags & Step::kEnd) break;
    }
    has_output = !starts_tile;
    starts_tile = flags & Step::kLast;
  }
  if (Lane() == 0) AwaitStoresRead();
}

extern "C" __global__ void __launch_bounds__((kMathGroups + 1) * kWarpgroupThreads, 1)
    attention_forward(const __grid_constant__ Params params,
                      const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (threadIdx.x == 0) {
    shared.query_pipe.Init(kMathWarps * 32);
    shared.key_pipe.Init(kMathWarps * 32);
    shared.value_pipe.Init(kMathWarps * 32);
    FenceForAsyncUnits();
  }
  __syncthreads();

  const int warp = WarpIndex();
  if (warp >= kMathWarps) {
    ShrinkRegisters<kLoaderRegisters>();
    if (warp == kMathWarps && Lane() == 0) Loader(params, shared).Run();
  } else {
    GrowRegisters<kMathRegisters>();
    RunMath(params, captures, shared, warp);
  }
}

}  // namespace kcd
