#include "kernels/attention/common/splits.h"

namespace kcd::attention {

SymInt ChooseSplits(const Workload& work) {
  // In steps: to start and finish a tile, and to launch the kernel that joins the parts.
  constexpr int kTileCost = 2;
  constexpr int kJoinCost = 2;
  // A long tile and a short one share a slot's time.
  const SymInt slots = work.slots * Select(work.is_uneven, 2, 1);
  // Past this many tiles, the last round of them is a small part of the whole.
  const SymInt tiles = Min(work.tiles, 2 * slots);
  const auto time_with = [&](int splits) {
    return CeilDiv(tiles * splits, slots) * (CeilDiv(work.steps, splits) + kTileCost);
  };
  SymInt best = 1;
  SymInt least = time_with(1) * 7 / 8;
  for (const int splits : {2, 3, 4, 6, 8, 16, 32}) {
    const SymInt time = time_with(splits) + kJoinCost + tiles * splits / work.parts_in_step;
    // A sparse mask has fewer steps than it seems, so it gets no more parts than run at once.
    const SymBool wins = time < least && (!work.is_uneven || tiles * splits <= slots);
    best = Select(wins, splits, best);
    least = Select(wins, time, least);
  }
  return best;
}

}  // namespace kcd::attention
