// Where a row's partial results lie, one for each split of its keys.
//
// Needs the generated Params and constants (parts.cc).

#pragma once

#include "kernels/attention/common/sequence.cuh"

namespace kcd {

struct Parts {
  long long first;
  int count;
};

// How many fragments a sequence's queries fill, for each set of heads that are packed together.
template <class P>
int FragmentsOf(const P& params, const Sequence& sequence) {
  return (sequence.queries() * params.packed_heads + kFragmentRows - 1) / kFragmentRows;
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
