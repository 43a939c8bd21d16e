// Which tiles of the score matrix an attention kernel must visit, and which of those hold masked
// positions.
//
// A line of the map belongs to one tile of queries and has two bits for each tile of keys. In a map
// made by key, it is the other way round.

#pragma once

namespace kcd {

// The bits of 32 consecutive tiles. A tile that is partial but not listed is faulty: its mask met a
// fault, so the forward pass makes its queries' results NaN.
struct alignas(8) MapWord {
  unsigned visited() const { return listed | partial; }
  unsigned faulty() const { return partial & ~listed; }

  // Other threads may mark and read the same word, but none may be listing this tile.
  void MarkFaulty(int bit) {
    atomicOr(&partial, 1U << bit);
    atomicAnd(&listed, ~(1U << bit));
  }

  unsigned listed;
  unsigned partial;
};

// A kernel parameter. Its strides, in words, are 0 along what the mask does not depend on.
struct TileMap {
  MapWord* words;
  long long strides[3];

  MapWord* Line(int b, int h, int line) const {
    return words + b * strides[0] + h * strides[1] + line * strides[2];
  }

  // One tile's two bits, shifted to the lowest place.
  MapWord At(int b, int h, int line, int tile) const {
    const MapWord word = Line(b, h, line)[tile / 32];
    return {word.listed >> tile % 32 & 1, word.partial >> tile % 32 & 1};
  }
};

// A kernel parameter: the bits that store_masks.cuh keeps for each fragment of a partial tile.
struct StoredMasks {
  char* bytes;
  // The strides of a batch entry, a head and 16 rows. They are 0 along what the mask does not
  // depend on.
  long long strides[3];

  char* Rows(int b, int h, int row) const {
    return bytes + b * strides[0] + h * strides[1] + (row >> 4) * strides[2];
  }
};

struct Visit {
  // The tile's index in its line, or a negative number once none is left.
  int tile;
  unsigned partial : 1;
  unsigned faulty : 1;
};

// Goes through the tiles that a line says to visit, from the last to the first. `line[i]` is its
// word i.
template <class Line>
class ListedTiles {
 public:
  ListedTiles(Line line, int tiles) : line_(line), index_((tiles + 31) / 32) {}

  Visit Next() {
    while (word_.visited() == 0) {
      if (index_ == 0) return {-1};
      word_ = line_[--index_];
    }
    const int tile = 31 - __clz(word_.visited());
    const unsigned bit = 1U << tile;
    const Visit visit = {index_ * 32 + tile, word_.partial >> tile, ~word_.listed >> tile};
    word_ = {word_.listed & ~bit, word_.partial & ~bit};
    return visit;
  }

 private:
  Line line_;
  int index_;
  MapWord word_ = {};
};

// As ListedTiles, for a line in which nothing is masked.
class AllTiles {
 public:
  explicit AllTiles(int end, int first = 0) : left_(end), first_(first) {}
  Visit Next() { return {--left_ < first_ ? -1 : left_}; }

 private:
  int left_;
  int first_;
};

// For ListedTiles: a line in which only the tiles from `first` up to `end` are visited.
struct PartOfLine {
  const MapWord* words;
  int first;
  int end;

  MapWord operator[](int index) const {
    const auto below = [&](int tile) {
      return __funnelshift_lc(~0U, 0, max(tile - index * 32, 0));
    };
    const unsigned kept = below(end) & ~below(first);
    return kept == 0 ? MapWord{} : MapWord{words[index].listed & kept, words[index].partial & kept};
  }
};

// As TilesOfLine, for the tiles from `first` up to `end`.
template <bool kMapped>
auto TilesOfPart(const TileMap& map, int b, int h, int line, int first, int end) {
  if constexpr (kMapped) {
    return ListedTiles(PartOfLine{map.Line(b, h, line), first, end}, end);
  } else {
    return AllTiles(end, first);
  }
}

template <bool kMapped>
auto TilesOfLine(const TileMap& map, int b, int h, int line, int tiles) {
  if constexpr (kMapped) {
    return ListedTiles(map.Line(b, h, line), tiles);
  } else {
    return AllTiles(tiles);
  }
}

}  // namespace kcd
