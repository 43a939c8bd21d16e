// The main loop that takes one block's tile of queries over their keys and gives their softmax
// weights, on any GPU from sm_80 on, for any dtype and layout.
//
// Each warp takes kFragments times 16 queries. A tile of values is copied during Q K', and the next
// tile of keys during the softmax and whatever uses the weights.
//
// Needs the generated Params, Captures, mods and constants (key_walk.cc).

#pragma once

#include "kernels/attention/mainloop/query_rows.cuh"
#include "kernels/device/mma.cuh"

namespace kcd {

constexpr int kTileQueries = kThreads / 32 * kFragments * 16;

// How many tiles a piece of a sequence has (sequence.cuh).
constexpr int kTilesPerPiece = kHasSequences ? kPieceQueries / kTileQueries : 1;

struct WalkTiles {
  SharedTile<kTileQueries, kPaddedHeadDim, sizeof(Element)> query;
  SharedTile<kTileKeys, kPaddedHeadDim, sizeof(Element)> key;
  SharedTile<kTileKeys, kPaddedValueDim, sizeof(Element)> value;
};

using Weights = float[kTileKeys / 2];

// Each method is for the whole block.
class KeyWalk {
 public:
  // Whether this block has a tile. Only then may it make a KeyWalk.
  static bool HasTile(const Params& params) {
    if constexpr (!kHasSequences) return params.order.tiles != 0;
    AwaitPreviousKernel();
    return blockIdx.x < OrderOfQueryTiles<kTilesPerPiece>(params).tiles;
  }

  KeyWalk(const Params& params, const Captures& captures)
      : params_(params),
        work_(QueryTileAt<kTilesPerPiece>(params, blockIdx.x)),
        sequence_(params, work_.b),
        rows_{{params, captures}, {params, captures}} {}

  // This warp's first row in the tile.
  int first_row() const { return WarpIndex() * kFragments * 16; }
  int first_query(int m) const { return work_.rank * kTileQueries + first_row() + 16 * m; }
  const Work& work() const { return work_; }
  const Sequence& sequence() const { return sequence_; }
  QueryRows& rows(int m) { return rows_[m]; }

  // Starts to copy this tile's rows of a tensor that has one for each query. They have landed
  // before Run first calls `take`.
  template <class Tensor, class Tile>
  void StartRowCopy(const Tensor& tensor, Tile& to) const {
    tensor.template StartCopy<kThreads>(to, threadIdx.x,
                                        sequence_.Queries(work_.h, work_.rank * kTileQueries));
  }

  // For each tile of keys that `map` does not call empty, and with its values in `tiles`, it calls
  // `take(m, first_key, weights, must_rescale, rescale)` for each fragment, and then `finish()`.
  // The weights are as before dropout.
  template <class Map, class Take, class Finish>
  void Run(const Map& map, WalkTiles& tiles, Take take, Finish finish) {
    const int key_h = work_.h / params_.heads_per_key_head;
    const int row = first_row();
    const auto start_copy = [&](const auto& tensor, auto& to, Visit visit) {
      if (visit.tile >= 0) {
        sequence_.StartKeyCopy<kThreads>(tensor, to, threadIdx.x, key_h, visit.tile * kTileKeys);
      }
      CommitCopies();
    };

    StartRowCopy(params_.query, tiles.query);
    if constexpr (kMapped) AwaitPreviousKernel();
    auto keys = TilesOfLine<kMapped>(map, work_.b, work_.h, work_.rank,
                                     (sequence_.keys() + kTileKeys - 1) / kTileKeys);
    Visit visit = keys.Next();
    start_copy(params_.key, tiles.key, visit);
#pragma unroll
    for (int m = 0; m < kFragments; ++m) rows_[m].Start(work_.b, work_.h, first_query(m));

    while (visit.tile >= 0) {
      AwaitCopies();
      __syncthreads();
      start_copy(params_.value, tiles.value, visit);
      Weights scores[kFragments] = {};
      AddProduct<Element, kTf32, kPaddedHeadDim>(scores, SumOverColumns(tiles.query, row),
                                                 SumOverColumns(tiles.key));

      AwaitCopies();
      __syncthreads();
      const Visit next = keys.Next();
      start_copy(params_.key, tiles.key, next);

      const int first_key = visit.tile * kTileKeys;
      const bool masked = visit.partial || first_key + kTileKeys > sequence_.keys();
#pragma unroll
      for (int m = 0; m < kFragments; ++m) {
        FragmentMask mask;
        if (masked) mask = rows_[m].Mask<kTileKeys>(first_key, sequence_.keys(), visit.partial);
        if (visit.faulty) rows_[m].Poison();
        rows_[m].ModifyAndMask(scores[m], first_key, masked, mask);
        float rescale[2];
        const bool must_rescale = rows_[m].softmax().Weigh(scores[m], rescale);
        take(m, first_key, scores[m], must_rescale, rescale);
      }
      finish();
      visit = next;
    }
    AwaitCopies();
  }

 private:
  const Params& params_;
  Work work_;
  Sequence sequence_;
  QueryRows rows_[2];
};

}  // namespace kcd
