// What a backward kernel keeps of one warp's 16 keys, beside their gradients. Its fragments are
// transposed, with keys as rows and queries as columns, so that they feed dK and dV from registers.
//
// Needs the generated Params, Captures, mods and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/places.cuh"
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

// Each method is for the whole warp. The mods' faults are the forward pass's to report.
class KeyRows {
 public:
  // Where several warps work on the same keys, only one `counts` toward captured tensors'
  // gradients.
  KeyRows(const Params& params, const Captures& captures, int first_key, bool counts)
      : params_(params), captures_(captures), first_key_(first_key), counts_(counts) {}

  // Starts a step, and may overlap its products. Returns the mask if kMaskComesFirst.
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
    return step.masked && kMaskComesFirst ? Mask(step) : FragmentMask::All();
  }

  // Computes P' and dS' from `scores`, which is K Q', and `gradients`, which is V dO', and
  // overwrites both. Without a score mod, the caller shifts the scores, where that branch delays
  // nothing.
  Derivatives Differentiate(float (&scores)[kScoreCount], float (&gradients)[kScoreCount],
                            const Step& step, const TileTerms& terms, const FragmentMask& mask) {
    Derivatives result;
#pragma unroll
    for (int first = 0; first < kScoreCount; first += kRun) {
      ScoreMod::Result mods[kRun];
#pragma unroll
      for (int i = first; ScoreMod::kPresent && i < first + kRun; ++i) {
        mods[i - first] = Evaluate(i, step.first_query, scores[i]);
        scores[i] = mods[i - first].value;
      }
      if (ScoreMod::kPresent && (kWeighEveryRow || terms.shifted)) terms.Shift(scores, first, kRun);
#pragma unroll
      for (int i = first; i < first + kRun; ++i) {
        WeighOne(scores[i], gradients[i], i, mods[i - first], terms, mask.Keeps(i));
        if (i % 2 == 0) continue;
        result.weights[0].SetPair(i / 2, scores[i - 1], scores[i]);
        result.grad_scores[0].SetPair(i / 2, gradients[i - 1], gradients[i]);
      }
    }
    // Masking afterwards takes one copy of the mods, and gives zeros even where those gave NaN.
    if (step.masked) {
      const FragmentMask kept = kMaskComesFirst ? mask : Mask(step);
#pragma unroll
      for (int i = 0; i < kScoreCount; ++i) {
        result.weights[0].KeepIf(i, kept.Keeps(i));
        result.grad_scores[0].KeepIf(i, kept.Keeps(i));
      }
    }
    return result;
  }

  // Adds what was kept in registers to the captured tensors' gradients.
  void Finish() {
    if (ScoreMod::kSites == 0 || b_ < 0) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const ScoreMod::Result result = Evaluate(2 * r, 0, 0);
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
  // Whether the mask is computed while the products run. That hides the mask's cost, but the widest
  // fragments leave no registers to keep it in.
  static constexpr bool kMaskComesFirst =
      kScoreCount <= 32 || ScoreMod::kSites > 0 || kHasSequences;

  // How many scores go through the mod before any is shifted. Their slopes take a register each.
  static constexpr int kRun = kWeighEveryRow ? 2 : 8;

  int Key(int r) const { return first_key_ + FragmentRow(r); }

  FragmentMask Mask(const Step& step) const {
    return RowMasks<false>(captures_, step.b, step.h, Key(0))
        .Find<kTileQueries>(params_, captures_, step.first_query,
                            Sequence(params_, step.b).queries(), step.partial);
  }

  // Evaluates the score mod for element i of a fragment.
  ScoreMod::Result Evaluate(int i, int first_query, float score) const {
    const int r = i / 2 % 2;
    const int first_distance = Key(0) - (first_query + FragmentColumn(0));
    return ScoreMod::At(
        captures_, head_, ScoreMod::AtRow(captures_, head_, first_query + FragmentColumn(i)),
        columns_[r], first_distance + (8 * r - ColumnInLane(i)), score, params_.scale);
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

  // Turns a score, already modified and shifted, into its weight, and `gradient` from dP into dS.
  void WeighOne(float& score, float& gradient, int i, const ScoreMod::Result& mod,
                const TileTerms& terms, bool kept) {
    const float dropout_factor = !kDropout ? 1 : survivors_.Keeps(i) ? params_.dropout_scale : 0;
    const float unit = ScoreMod::kPresent ? kLog2E : params_.scale * kLog2E;
    const float weight = FastExp2(fmaf(score, unit, terms.Offset(i)));
    const float weighted = weight * (gradient * dropout_factor - terms.Delta(i));
    // Where the mod gave -inf, its slope may be infinite or NaN.
    const auto chain = [&](float slope) { return weight == 0 ? 0 : weighted * slope; };
    score = weight * dropout_factor;
    gradient = ScoreMod::kUnitSlope ? weighted : chain(mod.slope);
#pragma unroll
    for (int site = 0; site < ScoreMod::kSites; ++site) {
      const float share = kept ? chain(mod.sites[site].slope) : 0;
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
