// The shared memory of Hopper's forward kernel (hopper.cuh), and the producer thread that fills it.
//
// Needs the generated Params, Captures, mods and constants (forward.cc).

#pragma once

#include "kernels/attention/common/work_order.cuh"
#include "kernels/attention/forward/unseen_values.cuh"
#include "kernels/attention/masking/tile_map.cuh"
#include "kernels/device/tma.cuh"
#include "kernels/device/wgmma.cuh"

namespace kcd {

constexpr int kConsumerWarps = 4 * kConsumerGroups;
constexpr int kTileQueries = kWarpgroupRows * kConsumerGroups;

using QueryTile = SharedTile<kTileQueries, kHeadDim>;
using KeyTile = SharedTile<kTileKeys, kHeadDim>;
using ValueTile = SharedTile<kTileKeys, kValueDim>;
// The buffer through which a warp stores its rows of the output.
using OutTile = SharedTile<16, kOutColumns>;

// What the producer tells the consumer warps with each tile of keys.
struct alignas(16) Step {
  enum Flag : unsigned {
    kMasked = 1,    // Some position is masked, or past the last key.
    kPartial = 2,   // The map calls the tile partial.
    kFaulty = 4,    // The map calls it faulty.
    kBlank = 8,     // Nothing was loaded, and every position is masked.
    kLast = 16,     // The next step belongs to another tile of queries.
    kFlush = 32,    // This step only finishes the one before.
    kFinal = 64,    // With kFlush: no step follows, whatever the output's test says.
    kClears = 128,  // The values of keys with no weight are to be cleared (unseen_values.cuh).
  };

  // A tile's first key is a multiple of 64 below 2^30, which leaves 8 bits for the flags.
  static unsigned WordOf(int first_key) { return static_cast<unsigned>(first_key) << 2; }
  static int FirstKeyIn(unsigned word) { return word >> 8 << 6; }

  unsigned key_and_flags;
  int first_query;
  int b;
  int h;
};

// The producer's latest tiles, by their place in the WorkOrder.
class TileHistory {
 public:
  void Init() { count_ = back_ = 0; }
  void Add(unsigned index) { indices_[count_++ % kSlots] = index; }

  // Rewinds to the earliest tile whose output may not have been tested for NaN and infinities, and
  // returns it. Forward then gives the later ones, and at last `pending`.
  unsigned GoBack(unsigned pending) {
    indices_[count_ % kSlots] = pending;
    back_ = min(count_, kSlots - 1);
    return indices_[(count_ - back_) % kSlots];
  }
  bool IsBack() const { return back_ != 0; }
  unsigned Forward() { return indices_[(count_ - --back_) % kSlots]; }

 private:
  // The producer is at most kStages steps ahead, and a tile is tested a step after its last.
  static constexpr unsigned kSlots = 8;
  static_assert(kStages + 2 < kSlots);

  unsigned indices_[kSlots];
  unsigned count_;
  unsigned back_;
};

// The state for recomputing tiles. Once an output is found not finite (unseen_values.cuh), the
// producer goes back over the tiles that it may belong to. From then on it clears the unseen values
// in every step that may have some.
struct Recompute {
  void Init() {
    flushed.Init(kConsumerWarps * 32);
    keys_noted.Init(kConsumerWarps * 32);
    values_landed.Init(1);
    history.Init();
    clearings = 0;
    begun = false;
    needed = false;
  }

  SeenKeys<kTileKeys> seen_keys;
  // Opens when the output of the first flush has been tested. `needed` is then settled.
  Barrier flushed;
  // These two open once for each step that clears.
  Barrier keys_noted;
  Barrier values_landed;
  // These three belong to the producer, which has no registers for them.
  TileHistory history;
  unsigned clearings;
  bool begun;
  volatile bool needed;
};

struct Shared {
  QueryTile query[kQueryStages];
  KeyTile key[kStages];
  ValueTile value[kStages];
  OutTile out[kConsumerWarps];
  Step steps[kStages];
  Pipe<kQueryStages> query_pipe;
  Pipe<kStages> key_pipe;
  Pipe<kStages> value_pipe;
  Recompute recompute;
};
static_assert(sizeof(Shared) == kSharedBytes);

class Producer {
 public:
  Producer(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  void Run() {
    if constexpr (kMapped) AwaitPreviousKernel();
    Recompute& recompute = shared_.recompute;
    unsigned tiles_done = 0;
    for (unsigned index = blockIdx.x;;) {
      if (index < params_.order.tiles) {
        index = LoadQueryTile(index, tiles_done++);
      } else {
        const bool is_final = !kHidesKeys || recompute.begun;
        Send({Step::kFlush | Step::kBlank | Step::kMasked | (is_final ? Step::kFinal : 0),
              params_.queries, 0, 0},
             {-1});
        if (is_final) return;
        recompute.flushed.Wait(0);
        if (!recompute.needed) return;
      }
      if (kHidesKeys && recompute.needed && !recompute.begun) {
        recompute.begun = true;
        recompute.seen_keys.Forget<1>(0);
        index = recompute.history.GoBack(index);
      }
    }
  }

 private:
  // Where a tile of keys or of values starts. A blank step's `key` is negative.
  struct Place {
    int key;
    int h;
    int b;
  };

  // The next tile's index, less the size of the grid.
  unsigned NextTicket(unsigned index) {
    if constexpr (kHidesKeys) {
      TileHistory& history = shared_.recompute.history;
      if (history.IsBack()) return history.Forward() - gridDim.x;
      history.Add(index);
    }
    // Without a mask all tiles cost the same, so there is nothing to balance.
    // ptxas would make an atomicAdd wait for its result at once, to share it among lanes.
    return kMapped ? atomicInc(params_.work_counter, ~0U) : index;
  }

  // Sends all the steps of one tile of queries. Returns the next tile's index, which it fetches
  // while it waits to send the last step.
  unsigned LoadQueryTile(unsigned index, unsigned use) {
    const Work work = params_.order.At(index);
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
      unsigned word = key < 0 ? Step::kBlank | Step::kMasked : Step::WordOf(key);
      if (visit.partial) word |= Step::kPartial | Step::kMasked;
      if (visit.faulty) word |= Step::kFaulty;
      if (key + kTileKeys > params_.keys) word |= Step::kMasked;
      const bool may_hide = ScoreMod::kPresent || (kHidesKeys && word & Step::kMasked);
      if (may_hide && shared_.recompute.begun) word |= Step::kClears;
      if (next.tile < 0) {
        word |= Step::kLast;
        index = NextTicket(index);
      }
      Send({word, tile * kTileQueries, work.b, work.h},
           {key, key_h, work.b * params_.key_batch_step});
      visit = next;
    } while (visit.tile >= 0);
    return index + gridDim.x;
  }

  // Loads this step's keys, and the values of the step before.
  void Send(Step step, Place place) {
    const int stage = steps_sent_ % kStages;
    Barrier& keys_landed = shared_.key_pipe.Claim(steps_sent_);
    shared_.steps[stage] = step;
    LoadUnlessBlank(shared_.key[stage], params_.key, place, keys_landed);
    Barrier& values_ready = shared_.value_pipe.Claim(steps_sent_);
    const bool clears = kHidesKeys && previous_flags_ & Step::kClears;
    LoadUnlessBlank(shared_.value[stage], params_.value, previous_,
                    clears ? shared_.recompute.values_landed : values_ready);
    if (clears) ClearUnseen(shared_.value[stage], values_ready);
    previous_ = place;
    previous_flags_ = step.key_and_flags;
    ++steps_sent_;
  }

  // Zeroes the values of unseen keys. The consumers wait meanwhile, which is slow, but costs their
  // loop nothing when no tile is recomputed.
  void ClearUnseen(ValueTile& values, Barrier& ready) {
    Recompute& recompute = shared_.recompute;
    const unsigned parity = recompute.clearings++ % 2;
    recompute.values_landed.Wait(parity);
    recompute.keys_noted.Wait(parity);
    recompute.seen_keys.ClearOthers<1>(values, 0);
    FenceForAsyncUnits();
    ready.Arrive();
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
  unsigned previous_flags_ = 0;
};

}  // namespace kcd
