// How the kernels for decoding share out their work, and where they leave a row's partial results,
// one for each split of its keys.
//
// Needs the generated Params and constants (decode.cc).

#pragma once

#include "kernels/attention/common/sequence.cuh"
#include "kernels/device/fragment.cuh"

namespace kcd {

struct Parts {
  long long first;
  int count;
};

// How many fragments a sequence's queries fill, for each set of heads that are packed together.
inline int FragmentsOf(const Params& params, const Sequence& sequence) {
  return (sequence.queries() * params.packed_heads + kFragmentRows - 1) / kFragmentRows;
}

// A block's work: one fragment of a pack of heads, over one split of the keys.
struct Share {
  int b;
  int first_head;
  int first_row;
  unsigned split;
  // 0 if the block has no work.
  unsigned splits;

  int HeadOf(const Params& params, int row) const {
    return first_head + (first_row + row) % params.packed_heads;
  }
  int QueryOf(const Params& params, int row) const {
    return (first_row + row) / params.packed_heads;
  }

  // The block starts to copy the fragment's queries.
  template <class P, class Tile>
  void StartQueryCopy(const P& params, const Sequence& sequence, Tile& tile) const {
    params.query.template StartCopy<kThreads>(
        tile, threadIdx.x % kThreads, sequence.queries() * params.packed_heads - first_row,
        [&](int row) {
          return params.query.Row(sequence.Queries(HeadOf(params, row), QueryOf(params, row)));
        });
  }

  // A warp starts on the 16 rows from `row` on.
  template <class Rows>
  void StartRows(const Params& params, int row, Rows& rows) const {
    const int own[2] = {row + FragmentRow(0), row + FragmentRow(1)};
    rows.Start(b, {HeadOf(params, own[0]), HeadOf(params, own[1])},
               {QueryOf(params, own[0]), QueryOf(params, own[1])});
  }

  // The first of so many runs of keys that belongs to this split, or to one that many `later`.
  int FirstRun(long long runs, int later = 0) const { return runs * (split + later) / splits; }
};

// Blocks that read the same keys are neighbours.
template <class P>
Share OwnShare(const P& params) {
  const int packs = params.heads / params.packed_heads;
  if constexpr (kHasSequences) {
    AwaitPreviousKernel();
    if (blockIdx.x / packs >= *params.splits.count) return {};
    const Piece piece = params.splits.pieces[blockIdx.x / packs];
    const unsigned fragments = FragmentsOf(params, Sequence(params, piece.b));
    if (fragments == 0) return {};
    return {piece.b, static_cast<int>(blockIdx.x % packs * params.packed_heads),
            static_cast<int>(piece.index % fragments * kFragmentRows), piece.index / fragments,
            params.splits.ranges[piece.b].count / fragments};
  } else {
    return {static_cast<int>(blockIdx.x / params.fragments / packs),
            static_cast<int>(blockIdx.x / params.fragments % packs * params.packed_heads),
            static_cast<int>(blockIdx.x % params.fragments * kFragmentRows), blockIdx.y, gridDim.y};
  }
}

// The query must exist, and have partial results.
template <class P>
Parts PartsOfRow(const P& params, int b, int h, int query) {
  if constexpr (kHasSequences) {
    // Each piece has a fragment of rows for each pack of heads.
    const PieceRange range = params.partial_splits.ranges[b];
    const int fragments = FragmentsOf(params, Sequence(params, b));
    const int splits = range.count / fragments;
    const long long row = 1LL * kFragmentRows * fragments * (h / params.packed_heads) +
                          query * params.packed_heads + h % params.packed_heads;
    return {1LL * kFragmentRows * range.first * (params.heads / params.packed_heads) + row * splits,
            splits};
  } else {
    const long long row = (static_cast<long long>(b) * params.heads + h) * params.queries + query;
    return {row * params.splits, params.splits};
  }
}

}  // namespace kcd
