// Consecutive rows of a tensor that is [batch, heads, positions, columns].

#pragma once

namespace kcd {

// The positions from `first` up to `end`, which may be less.
struct RowRange {
  int b;
  int h;
  int first;
  int end;
};

}  // namespace kcd
