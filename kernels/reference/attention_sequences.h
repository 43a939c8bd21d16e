// Where the sequences of an attention launch lie in its tensors, for its reference. In a launch
// without `sequences`, each entry of the batch is one.

#pragma once

#include <array>
#include <optional>
#include <vector>

#include "kernels/reference/reference.h"

namespace kcd::reference {

// A batch, a head, and a query or a key.
using Position = std::array<int64_t, 3>;

// A "row" is a position in a tensor. A "place" is one as the mods see it: the sequence, the head,
// and the position from the sequence's start.
class SequenceLayout {
 public:
  struct Span {
    int64_t entry = 0;
    int64_t first = 0;
    int64_t length = 0;
  };
  struct Sequence {
    Span queries;
    // They include those that the launch appended.
    Span keys;
    int64_t new_keys = 0;
  };

  // The evidence must have the inputs that its request names, and outlive the result. Gives nothing
  // if a number is out of range, which the launch reports as a fault.
  static std::optional<SequenceLayout> Read(const Evidence& evidence);

  int64_t batch() const { return std::ssize(sequences_); }
  const Sequence& operator[](int64_t b) const { return sequences_[b]; }

  // These give nothing for a row that belongs to no sequence. Keys must be neither paged nor
  // reached through `key_entries`.
  std::optional<Position> PlaceOfQuery(Position row) const;
  std::optional<Position> PlaceOfKey(Position row) const;

  Position RowOfQuery(Position place) const;
  Position RowOfKey(Position place) const;

 private:
  std::optional<Position> PlaceIn(Span Sequence::* side, bool packed, Position row) const;

  std::vector<Sequence> sequences_;
  bool packed_queries_ = false;
  bool packed_keys_ = false;
  const View* page_table_ = nullptr;
  int64_t page_keys_ = 0;
};

}  // namespace kcd::reference
