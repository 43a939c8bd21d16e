// The kernel that copies a table of any layout to one whose rows TMA can read. A thread takes two
// elements.
//
// Needs the generated Params and constants (table.cc).

#pragma once

namespace kcd {

extern "C" __global__ void __launch_bounds__(kThreads)
    copy_table(const __grid_constant__ Params params) {
  const unsigned pair = blockIdx.x * kThreads + threadIdx.x;
  const unsigned row = pair / params.pairs_of_row;
  const unsigned plane = row / params.sizes[2];
  if (plane / params.sizes[1] >= params.sizes[0]) return;
  const unsigned short* from = params.from + plane / params.sizes[1] * params.strides[0] +
                               plane % params.sizes[1] * params.strides[1] +
                               row % params.sizes[2] * params.strides[2];
  const auto at = [&](unsigned column) -> unsigned {
    return column < params.sizes[3] ? from[column * params.strides[3]] : 0;
  };
  const unsigned column = pair % params.pairs_of_row * 2;
  params.to[pair] = at(column) | at(column + 1) << 16;
}

}  // namespace kcd
