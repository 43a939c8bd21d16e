// Attention's forward pass for a few queries, whose speed is that of reading the keys and values.
//
// The heads that share a key head are packed into the rows of one fragment, so that they share that
// read too. The keys are cut into runs of 16, which suits a paged cache, and these are split evenly
// among blocks of a single warp. Where there are several, each leaves a partial result, and
// combine.cuh joins them.
//
// Needs the generated Params, Captures, mods and constants (decode.cc).

#pragma once

#include "kernels/attention/forward/decode_parts.cuh"
#include "kernels/attention/forward/decode_products.cuh"
#include "kernels/attention/forward/unseen_values.cuh"
#include "kernels/attention/mainloop/query_rows.cuh"

namespace kcd {

struct Shared {
  QueryTile query;
  Products::KeyTile key[kStages];
  Products::ValueTile value[kStages];
  SeenKeys<kRunKeys> seen_keys;
};
static_assert(sizeof(Shared) == kSharedBytes);

// Adds this block's share of the runs to `rows` and `out`.
template <class Runs>
void Attend(const Params& params, Shared& shared, const Share& share, const Sequence& sequence,
            const Products& products, Runs& runs, bool clears_unseen, QueryRows& rows,
            Output& out) {
  const int key_h = share.first_head / params.heads_per_key_head;
  const int begin = share.FirstRun(runs.count());
  const int end = share.FirstRun(runs.count(), 1);
  // The runs that are being copied, oldest first.
  Run queue[kStages] = {};
  for (int index = begin - (kStages - 1); index < end; ++index) {
#pragma unroll
    for (int i = 1; i < kStages; ++i) queue[i - 1] = queue[i];
    if (const int ahead = index + kStages - 1; ahead < end) {
      queue[kStages - 1] = runs.At(ahead);
      const RowRange keys = sequence.Keys(key_h, queue[kStages - 1].first_key);
      params.key.StartCopy<32>(shared.key[ahead % kStages], Lane(), keys);
      params.value.StartCopy<32>(shared.value[ahead % kStages], Lane(), keys);
    }
    CommitCopies();
    if (index < begin) continue;

    AwaitCopies<kStages - 1>();
    __syncwarp();
    Scores scores = {};
    products.Score(scores, shared.key[index % kStages]);
    const Run run = queue[0];
    rows.ModifyAndMask(
        scores[0], run.first_key, true,
        rows.Mask<kRunKeys>(run.first_key, sequence.keys(), {~0U, run.partial ? ~0U : 0}));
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
    Products::AddValues(out, scores, values);
    __syncwarp();
  }
  AwaitCopies();
}

extern "C" __global__ void __launch_bounds__(32)
    attention_decode(const __grid_constant__ Params params,
                     const __grid_constant__ Captures captures) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const Share share = OwnShare(params);
  if (kHasSequences && share.splits == 0) return;
  const Sequence sequence(params, share.b);
  share.StartQueryCopy(params, sequence, shared.query);
  QueryRows rows(params, captures);
  share.StartRows(params, 0, rows);
  const Products products(shared.query);

  AwaitPreviousKernel();
  StartNextKernel();
  auto runs = RunsOf(params, sequence, share.b, share.first_head);
  Output out;
  bool again = false;
  do {
    Clear(out[0]);
    Attend(params, shared, share, sequence, products, runs, again, rows, out);
    again = kHidesKeys && MayBeNonFinite(out[0], rows.exists(0) & !again);
    if (again) {
      shared.seen_keys.Forget<32>(Lane());
      share.StartRows(params, 0, rows);
    }
  } while (again);
  if (runs.damaged()) {
    if (params.fault_code != 0) *captures.fault = params.fault_code;
    rows.Poison();
  }

  if (kFinishesUnsplit && share.splits == 1) {
    float factors[2];
    rows.Finish(factors);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      auto* row = params.out.Row(sequence.Queries(rows.h(r), rows.query(r)));
      params.out.StoreFragmentRow(rows.exists(r) ? row : nullptr, 0, out[0], r, factors[r]);
    }
    return;
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const RowSummary summary = rows.Summarise(r);
    if (!rows.exists(r)) continue;
    const long long part =
        PartsOfRow(params, share.b, rows.h(r), rows.query(r)).first + share.split;
    if (Lane() % 4 == 0) params.summaries[part] = summary;
    Products::Store(params.sums + part * kPaddedValueDim, out, r, rows.ValueScale());
  }
}

}  // namespace kcd
