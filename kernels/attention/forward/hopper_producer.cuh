// The shared memory of Hopper's forward kernel (hopper.cuh), and the producer thread that fills it.
//
// Needs the generated Params, Captures, mods and constants (hopper.cc).

#pragma once

#include "kernels/attention/common/sequence.cuh"
#include "kernels/attention/forward/page_loader.cuh"
#include "kernels/attention/forward/unseen_values.cuh"
#include "kernels/attention/masking/tile_map.cuh"
#include "kernels/attention/mods/table_tile.cuh"
#include "kernels/device/tma.cuh"
#include "kernels/device/wgmma.cuh"

namespace kcd {

constexpr int kConsumerWarps = 4 * kConsumerGroups;
constexpr int kTileQueries = kWarpgroupRows * (kSplitsValues ? 1 : kConsumerGroups);

// A tile of float8 counts its columns in pairs.
constexpr int kKeyColumns = kHeadDim * sizeof(KeyElement) / 2;

using QueryTile = SharedTile<kTileQueries, kKeyColumns>;
using KeyTile = SharedTile<kTileKeys, kKeyColumns>;
using ValueTile = SharedTile<kTileKeys, kOwnColumns*(kSplitsValues ? kConsumerGroups : 1)>;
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

  // There are fewer than 2^24 tiles of keys, which leaves 8 bits for the flags.
  static unsigned WordOf(int key_tile) { return static_cast<unsigned>(key_tile) << 8; }
  static int FirstKeyIn(unsigned word) { return (word >> 8) * kTileKeys; }

  unsigned key_and_flags;
  // The tile of queries: its first row, and the `b` and `h` of its Work.
  int first_row;
  int b;
  int h;
};

// The 16 queries of a warp. They start past the last query if there are none.
struct Strip {
  int h;
  int first_query;
};

// With kPacksHeads, `h` is a head of keys, and rows count through the strips of all its heads.
inline Strip StripAt(const Params& params, int h, unsigned row) {
  if constexpr (!kPacksHeads) return {h, static_cast<int>(row)};
  const unsigned padded = (params.queries + 15) / 16 * 16;
  const bool exists = row / padded < params.heads_per_key_head;
  return {static_cast<int>(h * params.heads_per_key_head + (exists ? row / padded : 0)),
          static_cast<int>(exists ? row % padded : padded)};
}

// With kSplitsKeys, a Work's `b` counts the splits of each entry of the batch.
template <class P>
unsigned SplitsOf(const P& params) {
  if constexpr (kSplitsKeys) return params.splits;
  return 1;
}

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
  TableTiles<kStages, kTileQueries, kTileKeys> table;
  Step steps[kStages];
  Pipe<kQueryStages> query_pipe;
  Pipe<kStages> key_pipe;
  Pipe<kStages> value_pipe;
  Recompute recompute;
  PageLoader key_loader;
  PageLoader value_loader;
};
static_assert(sizeof(Shared) == kSharedBytes);

class Producer {
 public:
  Producer(const Params& params, const Captures& captures, Shared& shared)
      : params_(params), captures_(captures), shared_(shared) {}

  void Run() {
    PrefetchMaps(params_.query, params_.key, params_.value, params_.out);
    if constexpr (kMapped || kHasSequences) AwaitPreviousKernel();
    SendTiles();
    if constexpr (kPageKeys != 0) {
      shared_.key_loader.Stop(steps_sent_);
      shared_.value_loader.Stop(steps_sent_);
    }
  }

 private:
  void SendTiles() {
    Recompute& recompute = shared_.recompute;
    unsigned tiles_done = 0;
    for (unsigned index = blockIdx.x;;) {
      if (index < OrderOfQueryTiles(params_).tiles) {
        index = LoadQueryTile(index, tiles_done++);
      } else {
        const bool is_final = !kHidesKeys || recompute.begun;
        Send({Step::kFlush | Step::kBlank | Step::kMasked | (is_final ? Step::kFinal : 0),
              kPacksHeads ? 1 << 30 : params_.queries, 0, 0},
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

  // The next tile's index, less the size of the grid.
  unsigned NextTicket(unsigned index) {
    if constexpr (kHidesKeys) {
      TileHistory& history = shared_.recompute.history;
      if (history.IsBack()) return history.Forward() - gridDim.x;
      history.Add(index);
    }
    // With neither a mask nor sequences, all tiles cost the same, so there is nothing to balance.
    // ptxas would make an atomicAdd wait for its result at once, to share it among lanes.
    return kMapped || kHasSequences ? atomicInc(params_.work_counter, ~0U) : index;
  }

  // Those that a tile of queries visits, or with kSplitsKeys one split of it.
  auto KeyTilesOf(Work work, int b, unsigned tiles) const {
    const int line = kPacksHeads ? 0 : work.rank;
    if constexpr (kSplitsKeys) {
      const unsigned splits = SplitsOf(params_);
      const auto start = [&](unsigned split) { return tiles * split / splits; };
      return TilesOfPart<kMapped>(params_.map, b, work.h, line, start(work.b % splits),
                                  start(work.b % splits + 1));
    } else {
      return TilesOfLine<kMapped>(params_.map, b, work.h, line, tiles);
    }
  }

  // Sends all the steps of one tile of queries. Returns the next tile's index, which it fetches
  // while it waits to send the last step.
  unsigned LoadQueryTile(unsigned index, unsigned use) {
    const Work work = QueryTileAt(params_, index);
    const int tile = work.rank;
    const int b = work.b / SplitsOf(params_);
    const Sequence sequence(params_, b);
    const int key_h = kPacksHeads ? work.h : work.h / params_.heads_per_key_head;
    auto keys = KeyTilesOf(work, b, (sequence.keys() + kTileKeys - 1) / kTileKeys);
    Visit visit = keys.Next();
    LoadQueries(shared_.query[use % kQueryStages], sequence, work, shared_.query_pipe.Claim(use));
    do {
      const Visit next = keys.Next();
      const int key = visit.tile * kTileKeys;
      unsigned word = key < 0 ? Step::kBlank | Step::kMasked : Step::WordOf(visit.tile);
      if (visit.partial) word |= Step::kPartial | Step::kMasked;
      if (visit.faulty) word |= Step::kFaulty;
      if (key + kTileKeys > sequence.keys()) word |= Step::kMasked;
      const bool may_hide = ScoreMod::kPresent || (kHidesKeys && word & Step::kMasked);
      if (may_hide && shared_.recompute.begun) word |= Step::kClears;
      if (next.tile < 0) {
        word |= Step::kLast;
        index = NextTicket(index);
      }
      Send({word, tile * kTileQueries, work.b, work.h}, {key, key_h, b});
      visit = next;
    } while (visit.tile >= 0);
    return index + gridDim.x;
  }

  void LoadQueries(QueryTile& tile, const Sequence& sequence, Work work, Barrier& landed) const {
    landed.ArriveExpecting(QueryTile::kBytes);
#pragma unroll 1
    for (int row = 0; row < kTileQueries; row += kPacksHeads ? 16 : kTileQueries) {
      const Strip strip = StripAt(params_, work.h, work.rank * kTileQueries + row);
      LoadTile(tile, BoxOf(params_.query, sequence.Queries(strip.h, strip.first_query)), landed,
               row);
    }
  }

  // Loads this step's keys, and the values of the step before.
  void Send(Step step, KeyPlace place) {
    const int stage = steps_sent_ % kStages;
    Barrier& keys_landed = shared_.key_pipe.Claim(steps_sent_);
    shared_.steps[stage] = step;
    if (kHasTable && place.key >= 0) {
      shared_.table.Load(params_, captures_, stage, place.b, step.h, step.first_row, place.key,
                         keys_landed);
    }
    LoadKeys(shared_.key[stage], params_.key, shared_.key_loader, place, keys_landed);
    Barrier& values_ready = shared_.value_pipe.Claim(steps_sent_);
    const bool clears = kHidesKeys && previous_flags_ & Step::kClears;
    LoadKeys(shared_.value[stage], params_.value, shared_.value_loader, previous_,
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

  template <class Tile, class Map>
  void LoadKeys(Tile& tile, const Map& map, PageLoader& loader, KeyPlace place, Barrier& landed) {
    if constexpr (kPageKeys != 0) {
      loader.Order(steps_sent_, place, landed);
    } else if (place.key < 0) {
      landed.Arrive();
    } else {
      landed.ArriveExpecting(Tile::kBytes);
      LoadTile(tile, BoxOf(map, Sequence(params_, place.b).Keys(place.h, place.key)), landed);
    }
  }

  const Params& params_;
  const Captures& captures_;
  Shared& shared_;
  unsigned steps_sent_ = 0;
  KeyPlace previous_ = {-1};
  unsigned previous_flags_ = 0;
};

}  // namespace kcd
