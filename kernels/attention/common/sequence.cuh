// The lengths of one entry of the batch, and where its rows lie.
//
// Needs the generated Params, kHasSequences and kPageKeys (sequences.cc). With kHasSequences, a
// kernel must wait for the one before it, and `queries` and `keys` in Params are only bounds.

#pragma once

#include "kernels/attention/common/sequence_tables.cuh"
#include "kernels/attention/common/work_order.cuh"
#include "kernels/device/row_range.cuh"

namespace kcd {

// It is a template so that Params need not have the members that its form does not read. Making one
// costs a load at most, so kernels that are short of registers keep only `b`.
template <class P>
class BasicSequence {
 public:
  BasicSequence(const P& params, int b) : params_(params), b_(b) {
    if constexpr (kHasSequences) record_ = params.sequences[b];
  }

  int queries() const { return kHasSequences ? record_.queries.length : params_.queries; }
  int keys() const { return kHasSequences ? record_.keys.length : params_.keys; }

  // The queries from `first` on, in `query` and the tensors like it.
  RowRange Queries(int h, int first) const {
    if constexpr (kHasSequences) return From(record_.queries, h, first);
    return {b_, h, first, params_.queries};
  }

  // The keys from `first` on, up to the end of its page if there are pages.
  RowRange Keys(int key_h, int first) const {
    if constexpr (kPageKeys != 0) {
      const int row = InPage(first);
      return {first < keys() ? Page(first) : 0, key_h, row, min(keys() - first + row, kPageKeys)};
    } else if constexpr (kHasSequences) {
      return From(record_.keys, key_h, first);
    } else if constexpr (requires { params_.key_batch_step; }) {
      return {b_ * params_.key_batch_step, key_h, first, params_.keys};
    } else {
      // The backward pass's main kernel counts `b` through the keys' own batch.
      return {b_, key_h, first, params_.keys};
    }
  }

  // As TensorView::StartCopy, for the keys or the values from `first` on, which is a multiple of
  // the tile's rows. With pages, that key must exist.
  template <int kThreads, class View, class Tile>
  void StartKeyCopy(const View& view, Tile& tile, unsigned thread, int key_h, int first) const {
    if constexpr (kPageKeys % Tile::kRows == 0) {
      view.template StartCopy<kThreads>(tile, thread, Keys(key_h, first));
    } else {
      view.template StartCopy<kThreads>(tile, thread, keys() - first, [&](int row) {
        const int key = min(first + row, keys() - 1);
        return view.Row(Page(key), key_h, InPage(key));
      });
    }
  }

 private:
  // The compiler warns of a division by 0 even in code that it discards.
  static constexpr unsigned kDivisor = kPageKeys != 0 ? kPageKeys : 1;

  static RowRange From(Span span, int h, int first) {
    return {span.entry, h, span.first + first, span.first + span.length};
  }
  static int InPage(int key) { return key % kDivisor; }
  int Page(int key) const { return params_.page_table.At(b_, key / kDivisor); }

  const P& params_;
  int b_;
  SequenceRecord record_;
};

using Sequence = BasicSequence<Params>;

// The order of the tiles of queries that exist. A piece of `query_pieces` has kPerPiece of them.
template <int kPerPiece = 1, class P>
WorkOrder OrderOfQueryTiles(const P& params) {
  WorkOrder order = params.order;
  if constexpr (kHasSequences) {
    order.tiles_per_head = *params.query_pieces.count * kPerPiece;
    order.tiles = order.tiles_per_head * order.heads;
  }
  return order;
}

// One of those tiles. The result's `rank` is the tile's number within its sequence.
template <int kPerPiece = 1, class P>
Work QueryTileAt(const P& params, unsigned index) {
  if constexpr (kHasSequences) {
    const Work work = OrderOfQueryTiles<kPerPiece>(params).At(index);
    const Piece piece = params.query_pieces.pieces[work.rank / kPerPiece];
    return {piece.b, work.h, piece.index * kPerPiece + work.rank % kPerPiece};
  } else {
    const Work work = params.order.At(index);
    return {work.b, work.h, static_cast<int>(params.order.tiles_per_head - 1 - work.rank)};
  }
}

}  // namespace kcd
