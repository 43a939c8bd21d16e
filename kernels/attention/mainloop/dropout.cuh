// Which weights dropout keeps. Both passes draw them again from the seed, so nothing is stored.
//
// A weight is kept if its 16-bit draw is at least the threshold. With all arithmetic unsigned:
//
//   1. The head's stream is the output function of SplitMix64, applied to
//      seed + 0x9e3779b97f4a7c15 * (b * 2^32 + h + 1).
//   2. x is the stream's low word + (q_idx & ~8), and y its high word + (kv_idx & ~8).
//   3. (x, y) goes through seven rounds of Philox2x32 with the key 0.
//   4. The draw is in y if q_idx & 8, and else in x. It is the high half if kv_idx & 8.
//
// The four weights that share a counter are those that one lane holds both in a fragment and in its
// transpose, so neither pass computes a draw that it does not use.

#pragma once

namespace kcd {

// The draws of 16 columns of a fragment, which are eight elements of each lane.
template <bool kKeysAreRows>
struct DropoutDraws {
  // For element i of the fragment. `threshold` is in the high half of its word.
  bool Keeps(int i, unsigned threshold) const {
    const bool later_row = i / 2 % 2 != 0, later_column = i / 4 % 2 != 0;
    const unsigned word = words[i % 2][kKeysAreRows ? later_column : later_row];
    const bool high = kKeysAreRows ? later_row : later_column;
    return (high ? word : word << 16) >= threshold;
  }

  unsigned words[2][2];
};

// The draws of one head.
struct DropoutStream {
  // `row` and `column` are those of the lane's first element among the eight.
  template <bool kKeysAreRows>
  DropoutDraws<kKeysAreRows> At(int row, int column) const {
    DropoutDraws<kKeysAreRows> draws;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      unsigned x = low + (kKeysAreRows ? column + i : row);
      unsigned y = high + (kKeysAreRows ? row : column + i);
#pragma unroll
      for (unsigned round = 0; round < 7; ++round) {
        const unsigned long long product = 0xd256d193ULL * x;
        x = static_cast<unsigned>(product >> 32) ^ y ^ (round * 0x9e3779b9U);
        y = static_cast<unsigned>(product);
      }
      draws.words[i][0] = x;
      draws.words[i][1] = y;
    }
    return draws;
  }

  unsigned low;
  unsigned high;
};

inline DropoutStream StreamOfHead(unsigned long long seed, unsigned b, unsigned h) {
  unsigned long long z = seed + 0x9e3779b97f4a7c15ULL * ((1ULL * b << 32) + h + 1);
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ z >> 27) * 0x94d049bb133111ebULL;
  z ^= z >> 31;
  return {static_cast<unsigned>(z), static_cast<unsigned>(z >> 32)};
}

}  // namespace kcd
