// What a backward kernel keeps of one warp's 16 keys, beside their gradients. Its fragments are
// transposed, with keys as rows and queries as columns, so that they feed dK and dV from registers.
//
// Needs the generated Params, Captures, mods and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/key_parts.cuh"
#include "kernels/attention/backward/query_walk.cuh"
#include "kernels/attention/mainloop/dropout.cuh"
#include "kernels/attention/masking/find_mask.cuh"
#include "kernels/device/mma.cuh"

namespace kcd {

constexpr int kScoreCount = kTileQueries / 2;

// The terms (query_sums.cuh) of one step's queries. `i` and `first` count the elements of a
// fragment.
struct TileTerms {
  float Offset(int i) const { return pairs[FragmentColumn(i & ~1) / 2].offset[i % 2]; }
  float Delta(int i) const { return pairs[FragmentColumn(i & ~1) / 2].delta[i % 2]; }

  void Shift(float (&scores)[kScoreCount], int first = 0, int count = kScoreCount) const {
#pragma unroll
    for (int i = first; i < first + count; ++i) {
      scores[i] = __fsub_rn(scores[i], shifts[FragmentColumn(i)]);
    }
  }

  const QueryTerms* pairs;
  const float* shifts;
  // If this is false, the shifts are all 0, and are not read.
  bool shifted;
};

// P', and dS' for the scaled scores.
struct Derivatives {
  RegisterOperand<Element, kTileQueries> weights[1];
  RegisterOperand<Element, kTileQueries> grad_scores[1];
};

// For a whole warp, whose fragment has the step's queries from `query` on, and kSeesAllKeys.
template <int kCount>
void StoreGradQuery(const Params& params, const Step& step, int query, int column,
                    const float (&fragment)[kCount]) {
  params.grad_query.StoreFragment(
      Sequence(params, step.b).Queries(step.h, step.first_query + query), column, fragment,
      {params.scale, params.scale});
}

// Each method is for the whole warp. The mods' faults are the forward pass's to report.
class KeyRows {
 public:
  // Where several warps work on the same keys, only one `counts` toward captured tensors'
  // gradients.
  KeyRows(const Params& params, const Captures& captures, int first_key, bool counts)
      : params_(params), captures_(captures), first_key_(first_key), counts_(counts) {}

  // Starts a step, and may overlap its products. Returns its mask.
  FragmentMask Enter(const Step& step) {
    __builtin_assume(step.first_query >= 0 && step.first_query < 1 << 30);
    if (ScoreMod::kPresent && (step.b != b_ || step.h != h_)) {
      Finish();
      b_ = step.b;
      h_ = step.h;
      head_ = ScoreMod::AtHead(captures_, b_, h_);
#pragma unroll
      for (int r = 0; r < 2; ++r) columns_[r] = ScoreMod::AtColumn(captures_, head_, Key(r));
    }
    if constexpr (kDropout) survivors_ = DrawSurvivors(step);
    return step.masked ? Mask(step) : FragmentMask::All();
  }

  // Computes P' and dS' from `scores`, which is K Q', and `gradients`, which is V dO', and
  // overwrites `scores`. Without a score mod, the caller shifts the scores, where that branch
  // delays nothing.
  //
  // With kWeighsFirst, it calls `between` with P' before it first reads `gradients`. With
  // kRoundsWeights too, dS' comes of that rounded P', so the scores' registers are free by then.
  template <class Table, class Between>
  Derivatives Differentiate(float (&scores)[kScoreCount], const float (&gradients)[kScoreCount],
                            const Step& step, const TileTerms& terms, const FragmentMask& mask,
                            const Table& table, Between between) {
    Derivatives result;
    // The gradient of a weight, less the row's mean of those.
    const auto excess = [&](int i) { return gradients[i] * DropoutFactor(i) - terms.Delta(i); };
    const auto chain_pair = [&](int pair) {
      const auto chain = [&](int i) {
        return !ScoreMod::kUnitSlope && scores[i] == 0 ? 0 : scores[i] * excess(i);
      };
      result.grad_scores[0].SetPair(pair, chain(2 * pair), chain(2 * pair + 1));
    };
#pragma unroll
    for (int first = 0; first < kScoreCount; first += kRun) {
      ScoreMod::Result mods[kRun];
#pragma unroll
      for (int i = first; ScoreMod::kPresent && i < first + kRun; ++i) {
        mods[i - first] = Evaluate(i, step.first_query, scores[i], table(i));
        scores[i] = mods[i - first].value;
      }
      if (ScoreMod::kPresent && (kWeighEveryRow || terms.shifted)) terms.Shift(scores, first, kRun);
      float kept[2];
#pragma unroll
      for (int i = first; i < first + kRun; ++i) {
        const float unit = ScoreMod::kPresent ? kLog2E : params_.scale * kLog2E;
        const float weight = FastExp2(fmaf(scores[i], unit, terms.Offset(i)));
        const ScoreMod::Result& mod = mods[i - first];
        kept[i % 2] = weight * DropoutFactor(i);
        // Where the mod gave -inf, its slopes may be infinite or NaN.
        scores[i] = ScoreMod::kUnitSlope || weight == 0 ? weight : weight * mod.slope;
        if (ScoreMod::kSites > 0)
          AddToSites(i, mod, mask.Keeps(i) && weight != 0, weight * excess(i));
        if (i % 2 == 0) continue;
        result.weights[0].SetPair(i / 2, kept[0], kept[1]);
        if (!kWeighsFirst) chain_pair(i / 2);
      }
    }
    // Masking afterwards takes one copy of the mods, and gives zeros even where those gave NaN.
    if (step.masked) {
      Obey(mask, result.weights[0]);
      if (!kWeighsFirst) Obey(mask, result.grad_scores[0]);
    }
    if constexpr (kWeighsFirst) {
      between(result.weights[0]);
#pragma unroll
      for (int pair = 0; pair < kScoreCount / 2; ++pair) {
        for (int i = 2 * pair; kRoundsWeights && i < 2 * pair + 2; ++i)
          scores[i] = result.weights[0][i];
        chain_pair(pair);
      }
      if (step.masked) Obey(mask, result.grad_scores[0]);
    }
    return result;
  }

  // Adds what was kept in registers to the captured tensors' gradients.
  void Finish() {
    if (ScoreMod::kSites == 0 || b_ < 0) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const ScoreMod::Result result = Evaluate(2 * r, 0, 0, 0);
#pragma unroll
      for (int site = 0; site < ScoreMod::kSites; ++site) {
        if (ScoreMod::Moves(site)) continue;
        const float total = QuadSum(site_sums_[r][site]);
        if (Lane() % 4 == 0) AddToSite(result.sites[site].address, total);
        site_sums_[r][site] = 0;
      }
    }
  }

 private:
  // How many scores go through the mod before any is shifted. Their slopes take a register each.
  static constexpr int kRun = kWeighEveryRow ? 2 : 8;

  int Key(int r) const { return first_key_ + FragmentRow(r); }

  FragmentMask Mask(const Step& step) const {
    return RowMasks<false>(captures_, step.b, step.h, Key(0))
        .Find<kTileQueries>(params_, captures_, step.first_query,
                            Sequence(params_, step.b).queries(), step.partial);
  }

  // Evaluates the score mod for element i of a fragment.
  ScoreMod::Result Evaluate(int i, int first_query, float score, float from_table) const {
    const int r = i / 2 % 2;
    const int first_distance = Key(0) - (first_query + FragmentColumn(0));
    return ScoreMod::At(
        captures_, head_, ScoreMod::AtRow(captures_, head_, first_query + FragmentColumn(i)),
        columns_[r], first_distance + (8 * r - ColumnInLane(i)), score, params_.scale, from_table);
  }

  template <class Sum>
  void AddToSite(Sum* address, float gradient) const {
    if (counts_ && gradient != 0) atomicAdd(address, static_cast<Sum>(gradient));
  }

  // The weights that dropout keeps. As bits they take two registers, and are drawn while the
  // products run.
  FragmentMask DrawSurvivors(const Step& step) const {
    const DropoutStream stream = StreamOfHead(*params_.dropout_seed, step.b, step.h);
    FragmentMask survivors = {};
#pragma unroll
    for (int first = 0; first < kScoreCount; first += 8) {
      const auto draws = stream.At<true>(Key(0), step.first_query + FragmentColumn(first));
#pragma unroll
      for (int i = first; i < first + 8; ++i) {
        if (draws.Keeps(i, params_.dropout_threshold)) survivors.Keep(i);
      }
    }
    // Otherwise the compiler sees through the bits, and holds every draw until it is used.
    asm volatile("" : "+r"(survivors.rows[0]), "+r"(survivors.rows[1]));
    return survivors;
  }

  float DropoutFactor(int i) const {
    return !kDropout ? 1 : survivors_.Keeps(i) ? params_.dropout_scale : 0;
  }

  static void Obey(const FragmentMask& mask, RegisterOperand<Element, kTileQueries>& operand) {
#pragma unroll
    for (int i = 0; i < kScoreCount; ++i) operand.KeepIf(i, mask.Keeps(i));
  }

  // `gradient` is that of element i's modified score.
  void AddToSites(int i, const ScoreMod::Result& mod, bool counts, float gradient) {
#pragma unroll
    for (int site = 0; site < ScoreMod::kSites; ++site) {
      const float share = counts ? gradient * mod.sites[site].slope : 0;
      if (ScoreMod::Moves(site)) {
        AddToSite(mod.sites[site].address, share);
      } else {
        site_sums_[i / 2 % 2][site] += share;
      }
    }
  }

  const Params& params_;
  const Captures& captures_;
  int first_key_;
  bool counts_;
  int b_ = -1;
  int h_ = -1;
  FragmentMask survivors_;
  ScoreMod::Head head_;
  ScoreMod::Column columns_[2];
  float site_sums_[2][ScoreMod::kSites + 1] = {};
};

}  // namespace kcd
