// The epilogue of Hopper's backward kernel, which runs on the three spare warps of the producer's
// warpgroup. They convert the dQ sums of heads that are done, and clear those of heads to come. As
// kernels of their own, these two steps would leave the tensor cores idle for a sixth of the time
// under a sparse mask.
//
// For each tile of keys, the warps clear a share of the head that is `margin` later, and convert a
// share of the head that is `margin` earlier. The margin is at least a section (work_order.cuh), so
// every wait is for tiles that were taken earlier, and none is circular.
//
// Needs the generated Params and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/places.cuh"
#include "kernels/device/tma.cuh"

namespace kcd {

constexpr int kEpilogueWarps = 3;

class Epilogue {
 public:
  Epilogue(const Params& params, Work keys)
      : params_(params), owner_(keys.b * params.order.heads + keys.h), rank_(keys.rank) {}

  // The producer calls this before anything is added to its head's sums.
  void AwaitCleared() const {
    if (owner_ >= sums().margin) AwaitCount(&sums().progress[owner_].cleared, full_count());
  }

  // Each epilogue warp calls Clear, Convert and Report, in that order.

  void Clear(int warp) const {
    if (!has_later()) return;
    const unsigned later = owner_ + sums().margin;
    ForMyStrips(later, warp, [&](Strip, RowRange, float4* values) {
#pragma unroll 4
      for (int i = Lane(); i < kDim * 4; i += 32) __stcs(values + i, float4{});
    });
    FenceGlobalForTma();
    CountUp(&sums().progress[later].cleared);
  }

  void Convert(int warp) const {
    if (owner_ < sums().margin) return;
    const unsigned earlier = owner_ - sums().margin;
    AwaitCount(&sums().progress[earlier].summed, full_count());
    ForMyStrips(earlier, warp, [&](Strip strip, RowRange queries, float4* values) {
      // There are registers for few loads at a time, so those should not wait for memory.
      if (Lane() == 0) PrefetchBytes(values, 16 * kDim * sizeof(float));
      sums().Convert<kDim % 32 == 0 && kSumsApart ? 32 : 16, kHeadDim>(
          strip, queries, params_.scale, params_.grad_query);
    });
  }

  // Call this once the consumer warps have added all that they will for this tile.
  void Report() const {
    if (has_later()) CountUp(&sums().progress[owner_].summed);
  }

  // Whether some tile's warps will wait for this one's Report.
  bool has_later() const { return owner_ + sums().margin < sums().owners; }

 private:
  const QuerySums<kDim>& sums() const { return params_.query_sums; }
  unsigned full_count() const { return kEpilogueWarps * params_.order.tiles_per_head; }

  template <class Action>
  void ForMyStrips(unsigned owner, int warp, Action action) const {
    const unsigned end = min((rank_ + 1) * params_.strips_per_tile, sums().strips_per_owner());
#pragma unroll 1
    for (unsigned index = rank_ * params_.strips_per_tile + warp; index < end;
         index += kEpilogueWarps) {
      const Strip strip = sums().StripOf(owner, index);
      const RowRange queries = QueriesOfStrip(params_, strip);
      if (IsSpare(queries)) continue;
      action(strip, queries, sums().Fragment(sums().Row(strip.b, strip.h, strip.first), 0));
    }
  }

  const Params& params_;
  unsigned owner_;
  unsigned rank_;
};

}  // namespace kcd
