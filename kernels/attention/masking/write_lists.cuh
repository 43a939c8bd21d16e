// The kernel that turns a map into block lists, as PyTorch's create_block_mask makes them: a row
// holds the listed blocks in order and then the others, and a block that hangs over an end is never
// full. A faulty tile is partial, so that attention meets its fault again. A warp makes one row of
// one list.
//
// Needs the generated Params and kThreads.

#pragma once

#include "kernels/device/warp.cuh"

namespace kcd {

extern "C" __global__ void __launch_bounds__(kThreads)
    write_lists(const __grid_constant__ Params params) {
  StartNextKernel();
  AwaitPreviousKernel();
  const int index = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  if (index >= params.all_lines) return;
  const int line = index % params.lines;
  const int h = index / params.lines % params.heads;
  const int b = index / params.lines / params.heads;
  const bool wants_partial = blockIdx.y == 0;
  const BlockList& list = wants_partial ? params.partial_list : params.full_list;
  const MapWord* words = params.map.Line(b, h, line);

  const auto members = [&](int word) {
    unsigned partial = line < params.whole_lines ? words[word].partial : ~0U;
    if (word == params.whole_tiles / 32) partial |= ~0U << params.whole_tiles % 32;
    return words[word].visited() & (wants_partial ? partial : ~partial);
  };
  const int word_count = (list.capacity + 31) / 32;
  int count = 0;
  for (int word = Lane(); word < word_count; word += 32) count += __popc(members(word));
  count = __reduce_add_sync(kAllLanes, count);
  if (Lane() == 0) list.Count(b, h, line) = count;

  int before = 0;
  for (int word = 0; word < word_count; ++word) {
    const unsigned bits = members(word);
    const int block = word * 32 + Lane();
    const int rank = before + __popc(bits & ((1U << Lane()) - 1));
    if (block < list.capacity) {
      list.Index(b, h, line, bits >> Lane() & 1 ? rank : count + block - rank) = block;
    }
    before += __popc(bits);
  }
}

}  // namespace kcd
