// Attention's forward pass on any GPU from sm_80 on, for any dtype and layout.
//
// Needs the generated Params, Captures, mods and constants (forward.cc).

#pragma once

#include "kernels/attention/forward/unseen_values.cuh"
#include "kernels/attention/mainloop/key_walk.cuh"

namespace kcd {

struct Shared {
  WalkTiles tiles;
  SeenKeys<kTileKeys> seen_keys;
};
static_assert(sizeof(Shared) == kSharedBytes);

using Output = float[kFragments][kPaddedValueDim / 2];

// For the whole block.
inline void Attend(const Params& params, Shared& shared, KeyWalk& walk, bool clears_unseen,
                   Output& out) {
#pragma unroll
  for (auto& fragment : out) Clear(fragment);
  RegisterOperand<Element, kTileKeys> operands[kFragments];
  walk.Run(
      params.map, shared.tiles,
      [&](int m, int first_key, Weights& weights, bool must_rescale, const float (&rescale)[2]) {
        if (must_rescale) {
          ScaleRows(out[m], rescale);
          if (clears_unseen) ClearFadedRows(out[m], rescale);
        }
        walk.rows(m).Drop(weights, first_key);
        operands[m].Set(weights);
        if (clears_unseen) shared.seen_keys.Note(walk.rows(m), weights);
      },
      [&] {
        if (clears_unseen) {
          __syncthreads();
          shared.seen_keys.ClearOthers<kThreads>(shared.tiles.value, threadIdx.x);
          __syncthreads();
        }
        AddProduct<Element, kTf32, kTileKeys>(out, operands, SumOverRows(shared.tiles.value));
      });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_forward(const __grid_constant__ Params params,
                      const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (kHasSequences && !KeyWalk::HasTile(params)) return;
  KeyWalk walk(params, captures);
  Output out;
  int again = 0;
  do {
    Attend(params, shared, walk, again, out);
    if constexpr (kHidesKeys) {
      shared.seen_keys.Forget<kThreads>(threadIdx.x);
      again = __syncthreads_or(MayBeNonFinite(out[0], walk.rows(0).exists(0) & !again));
    }
  } while (again);

#pragma unroll
  for (int m = 0; m < kFragments; ++m) {
    float factors[2];
    walk.rows(m).Finish(factors);
    params.out.StoreFragment(walk.sequence().Queries(walk.work().h, walk.first_query(m)), 0, out[m],
                             factors);
  }
}

}  // namespace kcd
