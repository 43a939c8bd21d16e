// The kernel that copies new keys and values to the ends of their sequences. A block takes one row
// of `new_key`, in all heads.
//
// Needs the generated Params and constants (index.cc).

#pragma once

#include "kernels/attention/common/sequence.cuh"

namespace kcd {

// The last sequence that starts at or before `row`, or 0 if none does.
inline int PackedSequenceAt(const Params& params, int row) {
  int low = 0;
  for (int high = params.batch - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (params.sequences[middle].queries.first <= row) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

template <int kColumns, class From, class To>
void Append(const Params& params, const From& from, const To& to, const RowView& scales, int b,
            RowRange source, RowRange place) {
#pragma unroll 4
  for (int i = threadIdx.x; i < params.key_heads * kColumns; i += kThreads) {
    const int h = i / kColumns;
    const int column = i % kColumns;
    const Element element = from.Row(source.b, h, source.first)[column * from.strides[3]];
    auto* row = to.Row(place.b, h, place.first);
    if constexpr (sizeof *row == 1) {
      constexpr float kLargest = 448;
      const float x = op::Cast<float>(element) / (scales.data != nullptr ? scales.At(b, h, 0) : 1);
      to.Store(row, column, fabsf(x) > kLargest ? copysignf(kLargest, x) : x);
    } else {
      row[column * to.strides[3]] = element;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    append_keys(const __grid_constant__ Params params) {
  StartNextKernel();
  AwaitPreviousKernel();
  const RowRange source = {static_cast<int>(blockIdx.x / params.new_rows), 0,
                           static_cast<int>(blockIdx.x % params.new_rows)};
  const int b = params.packed ? PackedSequenceAt(params, source.first) : source.b;
  const Sequence sequence(params, b);
  const int count = params.new_keys < 0 ? sequence.queries() : params.new_keys;
  const int index = source.first - sequence.Queries(0, 0).first;
  // A damaged sequence has no keys.
  if (index < 0 || index >= count || sequence.keys() == 0) return;
  const RowRange place = sequence.Keys(0, sequence.keys() - count + index);
  Append<kHeadDim>(params, params.new_key, params.key, params.key_scale, b, source, place);
  if constexpr (kHasValues) {
    Append<kValueDim>(params, params.new_value, params.value, params.value_scale, b, source, place);
  }
}

}  // namespace kcd
