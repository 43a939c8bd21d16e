// Strided tensors in global memory, and moving their rows without TMA.

#pragma once

#include "kernels/device/float8.cuh"
#include "kernels/device/fragment.cuh"
#include "kernels/device/row_range.cuh"
#include "kernels/device/shared_tile.cuh"

namespace kcd {

// Copies 16 bytes to shared memory, or writes zeros and reads nothing.
inline void StartChunkCopy(unsigned shared, const void* global, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(present ? 16 : 0)
               : "memory");
}

inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the kPending newest groups of this thread's copies.
template <int kPending = 0>
void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A kernel parameter: [batch, heads, positions, kColumns]. With kAligned, each row is a run of
// whole, aligned 16-byte chunks. A float8 tensor is read as the 16-bit type Read.
template <class T, int kColumns, bool kAligned, class Read = T>
struct TensorView {
  static constexpr int kChunk = 16 / sizeof(Read);
  static constexpr bool kWidens = sizeof(T) != sizeof(Read);

  T* data;
  long long strides[4];

  T* Row(int b, int h, int position) const {
    return data + b * strides[0] + h * strides[1] + position * strides[2];
  }

  T* Row(RowRange rows) const { return Row(rows.b, rows.h, rows.first); }

  // The 16 bytes from `column` on, with zeros past the row's end.
  uint4 LoadChunk(const T* row, int column) const {
    if constexpr (kAligned && kWidens) {
      const uint2 bytes =
          column < kColumns ? *reinterpret_cast<const uint2*>(row + column) : uint2{};
      return {WidenPair<Read>(bytes.x), WidenPair<Read>(bytes.x >> 16), WidenPair<Read>(bytes.y),
              WidenPair<Read>(bytes.y >> 16)};
    } else if constexpr (kAligned) {
      return column < kColumns ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
    } else {
      union {
        uint4 chunk = {};
        Read elements[kChunk];
      } gathered;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (column + i < kColumns) {
          gathered.elements[i] = op::Cast<Read>(row[(column + i) * strides[3]]);
        }
      }
      return gathered.chunk;
    }
  }

  // kThreads threads start to fill a tile, whose row r is at `row_at(r)` if r < rows, and else is
  // zeros. CommitCopies and AwaitCopies finish the job.
  template <int kThreads, class Tile, class RowAt>
  void StartCopy(Tile& tile, unsigned thread, int rows, RowAt row_at) const {
    constexpr int kPerRow = Tile::kColumns / kChunk;
    constexpr int kChunks = Tile::kRows * kPerRow;
    constexpr int kUnroll = kAligned ? 32 : 1;
    // Chunks that are converted wait in registers, so that a few loads are in flight together.
    constexpr int kBatch = 8;
    unsigned places[kBatch] = {};
    uint4 chunks[kBatch];
#pragma unroll kUnroll
    for (int first = 0; first < kChunks; first += kThreads) {
      if (kChunks % kThreads != 0 && first + thread >= kChunks) break;
      // In this form the compiler sees that a thread keeps to one column.
      const unsigned index = kThreads % kPerRow == 0 ? thread : first + thread;
      const int row = index / kPerRow + (kThreads % kPerRow == 0 ? first / kPerRow : 0);
      const int column = index % kPerRow * kChunk;
      const bool present = row < rows && (Tile::kColumns == kColumns || column < kColumns);
      if constexpr (kAligned && kWidens && kChunks % (kThreads * kBatch) == 0) {
        const int slot = first / kThreads % kBatch;
        places[slot] = tile.Chunk(row, column);
        chunks[slot] = LoadChunk(row_at(row), present ? column : kColumns);
#pragma unroll
        for (int i = 0; i < kBatch && slot == kBatch - 1; ++i) StoreChunk(places[i], chunks[i]);
      } else if constexpr (kAligned && !kWidens) {
        StartChunkCopy(tile.Chunk(row, column), row_at(row) + column, present);
      } else {
        StoreChunk(tile.Chunk(row, column), present ? LoadChunk(row_at(row), column) : uint4{});
      }
    }
  }

  // The same, for consecutive rows.
  template <int kThreads, class Tile>
  void StartCopy(Tile& tile, unsigned thread, RowRange rows) const {
    const T* start = Row(rows);
    StartCopy<kThreads>(tile, thread, rows.end - rows.first,
                        [&](int row) { return start + row * strides[2]; });
  }

  // A whole warp writes row `r` of each lane's part of a fragment, times `factor`, from
  // `first_column` on. A null `row` is skipped, and a factor of 0 gives zeros even from NaN.
  template <int kCount>
  void StoreFragmentRow(T* row, int first_column, const float (&fragment)[kCount], int r,
                        float factor) const {
    const auto value = [&](int i) { return factor == 0 ? 0 : fragment[i + 2 * r] * factor; };
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      if constexpr (kAligned && sizeof(T) == 2) {
        // Neighbours trade, so that a quad's stores fill a 32-byte sector.
        const bool odd = Lane() % 2;
        const unsigned left = Pack<T>(value(i), value(i + 1));
        const unsigned right = Pack<T>(value(i + 4), value(i + 5));
        const unsigned traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
        const int column = first_column + FragmentColumn(i) + (odd ? 6 : 0);
        if (row != nullptr && column < kColumns) {
          *reinterpret_cast<uint2*>(row + column) =
              odd ? uint2{traded, right} : uint2{left, traded};
        }
      } else {
#pragma unroll
        for (int j = i; j < i + 8; j += 4) {
          const int column = first_column + FragmentColumn(j);
          if (row == nullptr || column >= kColumns) continue;
          if constexpr (kAligned) {
            *reinterpret_cast<float2*>(row + column) = {value(j), value(j + 1)};
          } else {
            Store(row, column, value(j));
            if (column + 1 < kColumns) Store(row, column + 1, value(j + 1));
          }
        }
      }
    }
  }

  // The same for both rows, where the fragment's are the first 16 of `rows`.
  template <int kCount>
  void StoreFragment(RowRange rows, int first_column, const float (&fragment)[kCount],
                     const float (&factor)[2]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int position = rows.first + FragmentRow(r);
      StoreFragmentRow(position < rows.end ? Row(rows.b, rows.h, position) : nullptr, first_column,
                       fragment, r, factor[r]);
    }
  }

  void Store(T* row, int column, float value) const {
    row[kAligned ? column : column * strides[3]] = op::Cast<T>(value);
  }
};

// A kernel parameter: one float for each batch, head and position.
struct RowView {
  float* data;
  long long strides[3];

  float& At(int b, int h, int position) const {
    return data[b * strides[0] + h * strides[1] + position * strides[2]];
  }
  float& At(RowRange rows) const { return At(rows.b, rows.h, rows.first); }
};

}  // namespace kcd
