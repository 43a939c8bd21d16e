// The workspace in which the backward pass keeps what belongs to queries.

#pragma once

#include "kernels/device/counter.cuh"
#include "kernels/device/fragment.cuh"
#include "kernels/device/row_range.cuh"

namespace kcd {

// The terms of two consecutive queries. A score's weight is 2 to the power of (score - shift) *
// unit + offset. The shift is stored apart, since it is 0 for all but the rows that prepare.cuh
// weighs again.
struct alignas(16) QueryTerms {
  // -inf for a query with no key or past the last, whose weights so become 0.
  float offset[2];
  // The mean of grad_out * value under the weights, less grad_lse.
  float delta[2];
};

// 16 consecutive queries.
struct Strip {
  int b;
  int h;
  int first;
};

// For one head of keys, how many epilogue warps have finished clearing its sums, and how many have
// seen their tile added (epilogue.cuh).
struct Progress {
  unsigned cleared;
  unsigned summed;
};

// A kernel parameter. Each head has `padded_queries` rows, a whole number of tiles.
//
// Every tile of keys adds its share of grad_query to float32 sums. They lie in the order of a
// fragment's registers, so a warp adds one contiguous run.
//
// If one block takes all of a head's keys, kSeesAllKeys is set. It then writes grad_query itself.
// Between its tiles, if it has several, it keeps sums that no other block sees.
//
// The sums belong to the head of keys that their queries attend to. Those heads are numbered
// through the batch. The sums of the first `margin` are cleared by prepare.cuh, and those of the
// last `margin` converted by convert.cuh. The main kernel sees to the rest.
template <int kDim>
struct QuerySums {
  QueryTerms* terms;
  float* shifts;
  // For each strip, whether any of its shifts is not 0.
  bool* shifted;
  float4* sums;
  // For each 16 x 16 sums, how many tiles of keys have added to them. Null unless the kernel is
  // deterministic.
  unsigned* semaphores;
  // prepare.cuh clears these two. The first counts the tiles of keys that blocks have taken.
  unsigned* tickets;
  Progress* progress;
  int heads;
  int padded_queries;
  unsigned key_heads;
  unsigned heads_per_key_head;
  // How many heads of queries, over the whole batch, attend to one head of keys.
  unsigned sharers;
  unsigned owners;
  unsigned margin;

  unsigned OwnerOf(int b, int h) const {
    return (sharers == heads_per_key_head ? b * key_heads : 0) + h / heads_per_key_head;
  }

  unsigned strips_per_owner() const { return sharers * (padded_queries / 16U); }

  Strip StripOf(unsigned owner, unsigned strip) const {
    const unsigned sharer = strip / (padded_queries / 16U);
    return {static_cast<int>(owner / key_heads + sharer / heads_per_key_head),
            static_cast<int>(owner % key_heads * heads_per_key_head + sharer % heads_per_key_head),
            static_cast<int>(strip % (padded_queries / 16U) * 16)};
  }

  long long Row(int b, int h, int query) const {
    return (static_cast<long long>(b) * heads + h) * padded_queries + query;
  }

  // Whether any query has a shift, in the tile of kQueries that starts at `row`.
  template <int kQueries>
  bool IsShifted(long long row) const {
    return *reinterpret_cast<const op::UnsignedOf<kQueries / 16>::Type*>(shifted + row / 16) != 0;
  }

  // Where a fragment starts. Its corner's coordinates are multiples of 16.
  float4* Fragment(long long row, int column) const {
    return sums + (row * kDim + column * 16) / 4;
  }

  unsigned* Semaphore(long long row, int column) const {
    return semaphores + row / 16 * (kDim / 16) + column / 16;
  }

  // A whole warp calls this to add a fragment to the sums atomically. It may reach past kDim.
  template <int kCount>
  void Add(long long row, int column, const float (&fragment)[kCount]) const {
    float4* to = Fragment(row, column) + Lane();
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      if (kDim % (2 * kCount) != 0 && column + 2 * i >= kDim) break;
#if __CUDA_ARCH__ >= 900
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + i * 8),
                   "f"(fragment[i]), "f"(fragment[i + 1]), "f"(fragment[i + 2]),
                   "f"(fragment[i + 3])
                   : "memory");
#else
      for (int j = 0; j < 4; ++j) atomicAdd(&to[i * 8].x + j, fragment[i + j]);
#endif
    }
  }

  // As Add, but waits until `turn` other tiles have added, so that the sums are rounded alike at
  // every run. Those tiles must belong to blocks that have started.
  template <int kCount>
  void AddInOrder(long long row, int column, const float (&fragment)[kCount], int turn) const {
    unsigned* done = Semaphore(row, column);
    AwaitCount(done, turn);
    Add(row, column, fragment);
    CountUp(done);
  }

  // For a whole warp. Scales the finished sums, and stores them kColumns at a time.
  template <int kColumns, int kHeadDim, class View>
  void Convert(Strip strip, RowRange queries, float scale, const View& grad_query) const {
    const float4* from = Fragment(Row(strip.b, strip.h, strip.first), 0) + Lane();
#pragma unroll 1
    for (int column = 0; column < kHeadDim; column += kColumns) {
      alignas(16) float fragment[kColumns / 2];
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        reinterpret_cast<float4*>(fragment)[i] = __ldcg(from + column * 4 + i * 32);
      }
      grad_query.StoreFragment(queries, column, fragment, {scale, scale});
    }
  }
};

}  // namespace kcd
