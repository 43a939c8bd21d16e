// How the backward pass's work and sums (query_sums.cuh) map to sequences.
//
// With kHasSequences, both see a batch of one. Its tiles of keys are `key_pieces`, and its rows are
// `query_pieces`, of kPieceQueries each. There is room for as many pieces as any lengths can have.
//
// Needs the generated Params and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/query_sums.cuh"
#include "kernels/attention/common/sequence.cuh"

namespace kcd {

// What is added to a sequence's queries to give their rows.
template <class P>
int FirstRowOf(const P& params, int b) {
  if constexpr (kHasSequences) return params.query_pieces.ranges[b].first * kPieceQueries;
  return 0;
}

inline long long RowOfSums(const Params& params, int first_row, int b, int h, int query) {
  return params.query_sums.Row(kHasSequences ? 0 : b, h, first_row + query);
}

inline long long RowOfSums(const Params& params, int b, int h, int query) {
  return RowOfSums(params, FirstRowOf(params, b), b, h, query);
}

// The rows of `grad_query` that start with a strip's. With sequences there may be none, and then
// its sums need be neither cleared nor converted.
template <class P>
RowRange QueriesOfStrip(const P& params, Strip strip) {
  if constexpr (kHasSequences) {
    const unsigned place = strip.first / kPieceQueries;
    if (place >= *params.query_pieces.count) return {};
    const Piece piece = params.query_pieces.pieces[place];
    return Sequence(params, piece.b)
        .Queries(strip.h, piece.index * kPieceQueries + strip.first % kPieceQueries);
  } else {
    return {strip.b, strip.h, strip.first, params.queries};
  }
}

inline bool IsSpare(RowRange queries) { return kHasSequences && queries.first >= queries.end; }

// A block's work: a tile of one head's keys, and the part of its steps (key_parts.cuh).
struct KeyShare {
  int b;
  int h;
  int tile;
  unsigned part;
};

// That of a place in the order of work. A spare place gets a tile that is past the end.
template <int kKeys, class P>
KeyShare KeyShareOf(const P& params, Work work) {
  if constexpr (kHasSequences) {
    if (work.rank >= *params.key_pieces.count) return {0, work.h, params.keys / kKeys + 1};
    const Piece piece = params.key_pieces.pieces[work.rank];
    return {piece.b, work.h, piece.index};
  } else {
    return {work.b, work.h, static_cast<int>(work.rank / params.parts), work.rank % params.parts};
  }
}

}  // namespace kcd
