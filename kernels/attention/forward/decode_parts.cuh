// How the kernels for decoding share out their work.
//
// Needs the generated Params and constants (decode.cc).

#pragma once

#include "kernels/attention/forward/parts.cuh"
#include "kernels/device/fragment.cuh"

namespace kcd {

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

}  // namespace kcd
