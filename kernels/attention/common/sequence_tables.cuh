// What index_sequences.cuh finds out about a batch whose entries have lengths of their own, for the
// kernels that follow it.

#pragma once

namespace kcd {

// Where a sequence's queries, or its keys, lie in their tensor. Paged keys have only a length.
struct Span {
  int entry;
  int first;
  int length;
};

// A sequence that is damaged has no queries and no keys.
struct alignas(32) SequenceRecord {
  Span queries;
  Span keys;
};

// One of the pieces into which a sequence's work is cut, such as a tile.
struct alignas(8) Piece {
  int b;
  int index;
};

// One sequence's places in a PieceList.
struct alignas(8) PieceRange {
  int first;
  int count;
};

// A kernel parameter: the pieces of all sequences, the costliest sequences first. A piece may
// belong to a sequence that has since been found damaged.
struct PieceList {
  Piece* pieces;
  PieceRange* ranges;
  unsigned* count;
};

// A kernel parameter: int32 with one or two dimensions, or null.
struct IntTable {
  const int* data;
  long long strides[2];

  int At(int row, int column = 0) const { return data[row * strides[0] + column * strides[1]]; }
};

}  // namespace kcd
