// Attention's forward pass for a few queries, whose speed is that of reading the keys and values.
//
// The heads that share a key head are packed into the rows of one fragment, so that they share that
// read too. The keys are cut into runs of 16, which suits a paged cache, and these are split evenly
// among blocks of a single warp. Each leaves a partial result, and combine.cuh joins them.
//
// Needs the generated Params, Captures, mods and constants (forward.cc).

#pragma once

#include "kernels/attention/forward/unseen_values.cuh"
#include "kernels/attention/mainloop/query_rows.cuh"
#include "kernels/device/mma.cuh"

namespace kcd {

constexpr int kRunKeys = 16;

struct Run {
  int first_key;
  bool partial;
};

struct Shared {
  SharedTile<16, kPaddedHeadDim, sizeof(Element)> query;
  SharedTile<kRunKeys, kPaddedHeadDim, sizeof(Element)> key[kStages];
  SharedTile<kRunKeys, kPaddedValueDim, sizeof(Element)> value[kStages];
  SeenKeys<kRunKeys> seen_keys;
};
static_assert(sizeof(Shared) == kSharedBytes);

// The runs that a head's queries attend to.
class Runs {
 public:
  Runs(const Params& params, int b, int h) : params_(params), b_(b), h_(h) {
    if constexpr (kHasLists) {
      partial_blocks_ = params.partial_list.SafeCount(b, h, 0, damaged_);
      count_ = (partial_blocks_ + params.full_list.SafeCount(b, h, 0, damaged_)) * kPerBlock;
    } else {
      count_ = (params.keys + kRunKeys - 1) / kRunKeys;
    }
  }

  long long count() const { return count_; }
  // Whether the lists' counts, or an entry that was read, are out of range.
  bool damaged() const { return damaged_; }

  Run At(int index) {
    if constexpr (kHasLists) {
      const int entry = index / kPerBlock;
      const bool partial = entry < partial_blocks_;
      const int block = partial ? params_.partial_list.Index(b_, h_, 0, entry)
                                : params_.full_list.Index(b_, h_, 0, entry - partial_blocks_);
      if (block < 0 || block >= params_.key_blocks) {
        damaged_ = true;
        return {params_.keys, false};
      }
      return {block * kBlockKeys + index % kPerBlock * kRunKeys, partial};
    } else {
      return {index * kRunKeys, false};
    }
  }

 private:
  static constexpr int kPerBlock = kHasLists ? kBlockKeys / kRunKeys : 1;

  const Params& params_;
  int b_;
  int h_;
  int partial_blocks_ = 0;
  int count_;
  bool damaged_ = false;
};

// Adds this block's share of the runs to `rows` and `out`.
inline void Attend(const Params& params, Shared& shared, Runs& runs, int key_b, int key_h,
                   bool clears_unseen, QueryRows& rows, float (&out)[1][kPaddedValueDim / 2]) {
  const int begin = runs.count() * blockIdx.y / gridDim.y;
  const int end = runs.count() * (blockIdx.y + 1) / gridDim.y;
  // The runs that are being copied, oldest first.
  Run queue[kStages] = {};
  for (int index = begin - (kStages - 1); index < end; ++index) {
#pragma unroll
    for (int i = 1; i < kStages; ++i) queue[i - 1] = queue[i];
    if (const int ahead = index + kStages - 1; ahead < end) {
      queue[kStages - 1] = runs.At(ahead);
      const int first_key = queue[kStages - 1].first_key;
      params.key.StartCopy<32>(shared.key[ahead % kStages], Lane(), key_b, key_h, first_key,
                               params.keys);
      params.value.StartCopy<32>(shared.value[ahead % kStages], Lane(), key_b, key_h, first_key,
                                 params.keys);
    }
    CommitCopies();
    if (index < begin) continue;

    AwaitCopies<kStages - 1>();
    __syncwarp();
    float scores[1][kRunKeys / 2] = {};
    AddProduct<Element, kTf32, kPaddedHeadDim>(scores, SumOverColumns(shared.query),
                                               SumOverColumns(shared.key[index % kStages]));
    const Run run = queue[0];
    rows.ModifyAndMask(
        scores[0], run.first_key, true,
        rows.Mask<kRunKeys>(run.first_key, params.keys, {~0U, run.partial ? ~0U : 0}));
    float rescale[2];
    if (rows.softmax().Weigh(scores[0], rescale)) {
      ScaleRows(out[0], rescale);
      if (clears_unseen) ClearFadedRows(out[0], rescale);
    }
    auto& values = shared.value[index % kStages];
    if (clears_unseen) {
      shared.seen_keys.Note(rows, scores[0]);
      __syncwarp();
      shared.seen_keys.ClearOthers<32>(values, Lane());
      __syncwarp();
    }
    RegisterOperand<Element, kRunKeys> weights[1];
    weights[0].Set(scores[0]);
    AddProduct<Element, kTf32, kRunKeys>(out, weights, SumOverRows(values));
    __syncwarp();
  }
  AwaitCopies();
}

extern "C" __global__ void __launch_bounds__(32)
    attention_decode(const __grid_constant__ Params params,
                     const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  // Blocks that read the same keys are neighbours.
  const int first_row = blockIdx.x % params.fragments * 16;
  const int packs = params.heads / params.packed_heads;
  const int first_head = blockIdx.x / params.fragments % packs * params.packed_heads;
  const int b = blockIdx.x / params.fragments / packs;
  const int key_b = b * params.key_batch_step;
  const int key_h = first_head / params.heads_per_key_head;
  const auto head_of = [&](int row) -> int {
    return first_head + (first_row + row) % params.packed_heads;
  };
  const auto query_of = [&](int row) -> int { return (first_row + row) / params.packed_heads; };

  params.query.StartCopy<32>(
      shared.query, Lane(), params.queries * params.packed_heads - first_row,
      [&](int row) { return params.query.Row(b, head_of(row), query_of(row)); });
  QueryRows rows(params, captures);
  const auto start_rows = [&] {
    rows.Start(b, {head_of(FragmentRow(0)), head_of(FragmentRow(1))},
               {query_of(FragmentRow(0)), query_of(FragmentRow(1))});
  };
  start_rows();

  AwaitPreviousKernel();
  StartNextKernel();
  Runs runs(params, b, first_head);
  float out[1][kPaddedValueDim / 2];
  bool again = false;
  do {
    Clear(out[0]);
    Attend(params, shared, runs, key_b, key_h, again, rows, out);
    again = kHidesKeys && MayBeNonFinite(out[0], rows.exists(0) & !again);
    if (again) {
      shared.seen_keys.Forget<32>(Lane());
      start_rows();
    }
  } while (again);
  if (runs.damaged()) {
    if (params.fault_code != 0) *captures.fault = params.fault_code;
    rows.Poison();
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const RowSummary summary = rows.Summarise(r);
    if (!rows.exists(r)) continue;
    const long long row = (static_cast<long long>(b) * params.heads + rows.h(r)) * params.queries;
    const long long part = (row + rows.query(r)) * gridDim.y + blockIdx.y;
    if (Lane() % 4 == 0) params.summaries[part] = summary;
#pragma unroll
    for (int i = 2 * r; i < kPaddedValueDim / 2; i += 4) {
      float* pair = params.sums + part * kPaddedValueDim + FragmentColumn(i);
      *reinterpret_cast<float2*>(pair) = {out[0][i], out[0][i + 1]};
    }
  }
}

}  // namespace kcd
