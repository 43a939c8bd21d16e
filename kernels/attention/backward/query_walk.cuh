// The tiles of queries that the backward pass visits for one tile of keys.
//
// Needs the generated Params and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/places.cuh"
#include "kernels/attention/masking/tile_map.cuh"

namespace kcd {

struct alignas(16) Step {
  // Negative after the last step.
  int first_query;
  int b;
  int h;
  // Some position is masked, or past an end.
  unsigned masked : 1;
  // The map calls the tile partial.
  unsigned partial : 1;
  // Hopper's producer sets the rest: whether some query has a shift, whether no step follows, and
  // the step's TurnOf.
  unsigned shifted : 1;
  unsigned last : 1;
  unsigned turn : 28;
};

// How many lower tiles of keys add to the sums of a step's queries, for QuerySums::AddInOrder.
inline unsigned TurnOf(const Params& params, const Step& step, unsigned key_tile) {
  if constexpr (!kDeterministic || !kMapped) return key_tile;
  const MapWord* line = params.map_by_query.Line(step.b, step.h, step.first_query / kTileQueries);
  unsigned turn = __popc(line[key_tile / 32].visited() & ((1U << key_tile % 32) - 1));
#pragma unroll 1
  for (int word = 0; word < key_tile / 32; ++word) turn += __popc(line[word].visited());
  return turn;
}

// Goes through every head, and every batch entry, that shares the keys, so that one block sums
// their gradients. The parts of a tile take its steps in turn.
class QueryWalk {
 public:
  // `keys` must outlive the object. Hopper's producer has it in shared memory, to spare registers.
  QueryWalk(const Params& params, const KeyShare& keys)
      : params_(params), keys_(keys), tiles_(TilesOfLine<kMapped>(params.map, 0, 0, 0, 0)) {
    if (kHasSequences && keys.tile * kTileKeys >= Sequence(params, keys.b).keys()) {
      heads_begun_ = params.query_sums.sharers;
    }
  }

  Step Next() {
    const Sequence sequence(params_, keys_.b);
    int to_pass = kHasSequences ? 0 : heads_begun_ == 0 ? keys_.part : params_.parts - 1;
    Visit visit;
#pragma unroll 1
    while ((visit = tiles_.Next()).tile < 0 || to_pass-- > 0) {
      if (visit.tile >= 0) continue;
      if (heads_begun_ == params_.query_sums.sharers) return {-1};
      if constexpr (kHasSequences) {
        h_ = keys_.h * params_.heads_per_key_head + heads_begun_;
      } else {
        b_ = keys_.b + heads_begun_ / params_.heads_per_key_head;
        h_ = keys_.h * params_.heads_per_key_head + heads_begun_ % params_.heads_per_key_head;
      }
      ++heads_begun_;
      tiles_ = TilesOfLine<kMapped>(params_.map, b(), h_, keys_.tile,
                                    (sequence.queries() + kTileQueries - 1) / kTileQueries);
    }
    const bool ragged = (visit.tile + 1) * kTileQueries > sequence.queries() ||
                        (keys_.tile + 1) * kTileKeys > sequence.keys();
    return {.first_query = visit.tile * kTileQueries,
            .b = b(),
            .h = h_,
            .masked = visit.partial || ragged,
            .partial = visit.partial};
  }

 private:
  // No two sequences share their keys.
  int b() const { return kHasSequences ? keys_.b : b_; }

  const Params& params_;
  const KeyShare& keys_;
  decltype(TilesOfLine<kMapped>(TileMap(), 0, 0, 0, 0)) tiles_;
  unsigned heads_begun_ = 0;
  int b_ = 0;
  int h_ = 0;
};

}  // namespace kcd
