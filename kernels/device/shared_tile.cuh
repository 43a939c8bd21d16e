// Matrices in shared memory.

#pragma once

#include "kernels/device/warp.cuh"

namespace kcd {

constexpr int kPanelColumns = 64;

// Of 16-bit elements, in the one layout that TMA, wgmma and ldmatrix all read without bank
// conflicts. It is cut into panels of 64 columns, so a panel's row is 128 bytes. In each row the
// eight 16-byte chunks are permuted: chunk c of row r is stored at c ^ (r % 8).
template <int kRowCount, int kColumnCount, int kElementBytes = 2>
struct alignas(1024) SharedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kChunkColumns = 8;
  static constexpr int kPanels = (kColumns + kPanelColumns - 1) / kPanelColumns;
  static constexpr int kPanelBytes = kRows * 128;
  static constexpr int kBytes = kPanels * kPanelBytes;

  unsigned Panel(int panel) const { return SharedAddress(this) + panel * kPanelBytes; }

  // The address of the 16 bytes that start at `column`.
  unsigned Chunk(int row, int column) const {
    return Panel(column / kPanelColumns) + row * 128 + ((column / 8 ^ row) & 7) * 16;
  }

  // This lane's address for moving the 16 x 16 fragment whose corner is given, both multiples
  // of 16. Its quarters come top left, bottom left, top right, bottom right; or row by row if
  // kAcross.
  template <bool kAcross = false>
  unsigned Fragment(int row, int column) const {
    const int down = (kAcross ? Lane() / 16 : Lane() / 8) % 2;
    const int right = (kAcross ? Lane() / 8 : Lane() / 16) % 2;
    const unsigned in_panel = (Lane() % 8 + 8 * down) * 128 + (right ^ Lane() % 8) * 16;
    return Panel(column / kPanelColumns) + row * 128 + (in_panel ^ column % kPanelColumns * 2);
  }

  unsigned char bytes[kBytes];
};

// Of floats. Padding spreads a column over the banks.
template <int kRowCount, int kColumnCount>
struct alignas(16) SharedTile<kRowCount, kColumnCount, 4> {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kChunkColumns = 4;

  unsigned Chunk(int row, int column) const { return SharedAddress(&values[row][column]); }

  float values[kRows][kColumns + 4];
};

// `shared` is the address of a tile's Chunk.
inline void StoreChunk(unsigned shared, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(shared), "r"(chunk.x), "r"(chunk.y),
               "r"(chunk.z), "r"(chunk.w)
               : "memory");
}

// A tile as an operand of a product, which sums over its columns, or over its rows if kTransposed.
template <class TileType, bool kSumsOverRows>
struct SharedOperand {
  using Tile = TileType;
  static constexpr bool kTransposed = kSumsOverRows;

  const Tile& tile;
  // Where it starts in the other dimension.
  int first;
};

template <class Tile>
SharedOperand<Tile, false> SumOverColumns(const Tile& tile, int first_row = 0) {
  return {tile, first_row};
}
template <class Tile>
SharedOperand<Tile, true> SumOverRows(const Tile& tile, int first_column = 0) {
  return {tile, first_column};
}

template <class Operand>
concept InSharedMemory = requires { Operand::kTransposed; };

}  // namespace kcd
