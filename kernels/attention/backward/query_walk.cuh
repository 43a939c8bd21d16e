// The tiles of queries that the backward pass visits for one tile of keys.
//
// Needs the generated Params and constants (backward.cc).

#pragma once

#include "kernels/attention/common/sequence.cuh"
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
  // Some query has a shift. This is for Hopper's producer to set.
  unsigned shifted : 1;
  // How many tiles of keys add to these queries' sums before this one, for QuerySums::AddInOrder.
  unsigned turn : 29;
};

// Goes through every head, and every batch entry, that shares the keys, so that one block sums
// their gradients. In `keys`, `b` and `h` are the key's, and the rank is the tile.
class QueryWalk {
 public:
  // `keys` must outlive the object. Hopper's producer has it in shared memory, to spare registers.
  QueryWalk(const Params& params, const Work& keys)
      : params_(params), keys_(keys), tiles_(TilesOfLine<kMapped>(params.map, 0, 0, 0, 0)) {
    if (kHasSequences && keys.rank * kTileKeys >= Sequence(params, keys.b).keys()) {
      heads_begun_ = params.query_sums.sharers;
    }
  }

  Step Next() {
    const Sequence sequence(params_, keys_.b);
    Visit visit = tiles_.Next();
    while (visit.tile < 0) {
      if (heads_begun_ == params_.query_sums.sharers) return {-1};
      if constexpr (kHasSequences) {
        h_ = keys_.h * params_.heads_per_key_head + heads_begun_;
      } else {
        b_ = keys_.b + heads_begun_ / params_.heads_per_key_head;
        h_ = keys_.h * params_.heads_per_key_head + heads_begun_ % params_.heads_per_key_head;
      }
      ++heads_begun_;
      tiles_ = TilesOfLine<kMapped>(params_.map, b(), h_, keys_.rank,
                                    (sequence.queries() + kTileQueries - 1) / kTileQueries);
      visit = tiles_.Next();
    }
    const bool ragged = (visit.tile + 1) * kTileQueries > sequence.queries() ||
                        (keys_.rank + 1) * kTileKeys > sequence.keys();
    const int first_query = visit.tile * kTileQueries;
    return {first_query, b(), h_, visit.partial || ragged, visit.partial, false, Turn(visit.tile)};
  }

 private:
  // No two sequences share their keys.
  int b() const { return kHasSequences ? keys_.b : b_; }

  // How many lower tiles of keys visit these queries.
  unsigned Turn(int query_tile) const {
    if constexpr (!kDeterministic || !kMapped) return keys_.rank;
    const MapWord* line = params_.map_by_query.Line(b(), h_, query_tile);
    unsigned turn = __popc(line[keys_.rank / 32].visited() & ((1U << keys_.rank % 32) - 1));
    for (int word = 0; word < keys_.rank / 32; ++word) turn += __popc(line[word].visited());
    return turn;
  }

  const Params& params_;
  const Work& keys_;
  decltype(TilesOfLine<kMapped>(TileMap(), 0, 0, 0, 0)) tiles_;
  unsigned heads_begun_ = 0;
  int b_ = 0;
  int h_ = 0;
};

}  // namespace kcd
