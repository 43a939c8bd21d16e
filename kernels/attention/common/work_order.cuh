// The order in which an attention kernel takes its tiles.

#pragma once

namespace kcd {

struct Work {
  int b;
  int h;
  // Counts from 0 in each head. Kernels number their tiles so that the longest tend to come first.
  int rank;
};

// A kernel parameter. Heads go in sections whose streamed operands fit the L2 cache together. A
// section runs each rank for all its heads before the next. The odd, smaller section comes first,
// since the last one needs enough short tiles to even out the finish.
struct WorkOrder {
  unsigned tiles;
  unsigned tiles_per_head;
  unsigned heads;
  unsigned section_heads;
  unsigned first_section_heads;

  Work At(unsigned index) const {
    unsigned width = first_section_heads;
    unsigned head = 0;
    if (index >= width * tiles_per_head) {
      index -= width * tiles_per_head;
      const unsigned section_tiles = section_heads * tiles_per_head;
      head = width + index / section_tiles * section_heads;
      index %= section_tiles;
      width = section_heads;
    }
    head += index % width;
    return {static_cast<int>(head / heads), static_cast<int>(head % heads),
            static_cast<int>(index / width)};
  }
};

}  // namespace kcd
