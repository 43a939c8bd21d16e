// The kernel that works out the masks of a map's partial tiles, so that attention's own kernel
// loads one word a thread instead. Heads that share a mask then share its cost.
//
// The blocks in a column of the grid share out one line of the map. A warp takes 16 of its rows.
//
// Needs the generated Params, Captures, MaskMod and constants (masking.cc).

#pragma once

#include "kernels/attention/masking/find_mask.cuh"

namespace kcd {

extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    store_masks(const __grid_constant__ Params params, const __grid_constant__ Captures captures) {
  StartNextKernel();
  AwaitPreviousKernel();
  constexpr int kRows = kThreads / 32 * 16;
  const int line = blockIdx.x % params.lines;
  const int h = blockIdx.x / params.lines % params.heads;
  const int b = blockIdx.x / params.lines / params.heads;
  const int row = line * kRows + WarpIndex() * 16 + FragmentRow(0);
  const int rows = kByKey ? params.keys : params.queries;
  const int columns = kByKey ? params.queries : params.keys;

  MapWord* words = params.map.Line(b, h, line);
  ListedTiles tiles(words, (columns + kColumns - 1) / kColumns);
  const RowMasks<!kByKey> masks(captures, b, h, row);
  unsigned found = 0;
  for (Visit visit = tiles.Next(); visit.tile >= 0; visit = tiles.Next()) {
    const int first_column = visit.tile * kColumns;
    const bool ragged = first_column + kColumns > columns || (kByKey && (line + 1) * kRows > rows);
    if (!(visit.partial || ragged) || found++ % gridDim.y != blockIdx.y) continue;
    const FragmentMask mask =
        masks.WorkOut<kColumns>(params, captures, first_column, columns, visit.partial);
    MaskSlot<kColumns>(params.masks, b, h, row, first_column).Store(mask);
    // Without lists, the kernel that mapped the tiles has already reported the mask's faults.
    for (int r = 0; kReportsFaults && r < 2; ++r) {
      if (row + 8 * r >= rows || mask.faults[r] == 0) continue;
      ReportFaults(captures, mask.faults[r]);
      // A faulty tile is visited as a partial one is, so other warps that loop over this line still
      // visit the same tiles.
      words[visit.tile / 32].MarkFaulty(visit.tile % 32);
    }
  }
}

}  // namespace kcd
