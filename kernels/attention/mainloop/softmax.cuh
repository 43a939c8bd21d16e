// Softmax over rows whose scores arrive a block at a time.

#pragma once

#include "kernels/device/warp.cuh"

namespace kcd {

// What a softmax has gathered of one row. `reference` and `max` are logits.
struct RowSummary {
  float reference;
  // The sum of the weights, which are relative to the reference.
  float sum;
  // The greatest logit, ignoring NaN.
  float max;

  // Counts one more logit, which has no value. Returns what the accumulator must be multiplied by.
  float AddSink(float sink) {
    const float top = fmaxf(reference, sink);
    const auto weight = [&](float logit) {
      return logit == -Infinity() ? 0 : logit == top ? 1 : FastExp2((logit - top) * kLog2E);
    };
    const float fade = weight(reference);
    sum = fmaf(sum, fade, weight(sink));
    reference = top;
    return fade;
  }

  // The factor that normalises the accumulator. It is 0 for a row with every key masked.
  float Factor() const { return sum == 0 ? 0 : FastReciprocal(sum); }
  // The fast logarithm is off by up to 2^-21, which only float32 inputs would notice.
  template <bool kExact>
  float Lse() const {
    return reference + (kExact ? logf(sum) : __logf(sum));
  }
  float Max() const { return sum != sum && max != Infinity() ? sum : max; }
};

// The state of a lane's two rows of a fragment. Scores are in any positive `unit`: the logit is
// score * unit, which lets one FMA apply the scale, the change of base and the row's maximum.
//
// Weights are relative to a reference score that follows the row's maximum only when that has
// grown by a factor of 2^kSlack in weight. After a row's first blocks that is rare, so the
// accumulator is seldom rescaled.
//
// With kExact, the reference is always subtracted first, as float32's accuracy needs.
template <bool kExact>
class OnlineSoftmax {
 public:
  void Reset(float unit) {
    unit_ = unit;
    huge_ = 0;
    for (int r = 0; r < 2; ++r) {
      reference_[r] = -Infinity();
      max_[r] = -Infinity();
      offset_[r] = 0;
      sum_[r] = 0;
    }
  }

  // Replaces scores by their weights. Returns, for the whole warp, whether what was accumulated
  // from earlier weights must be multiplied by `rescale`, as it always must with `force`.
  template <int kCount>
  bool Weigh(float (&scores)[kCount], float (&rescale)[2], bool force = false) {
    float top[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
    const float row_top[2] = {fmaxf(top[0], top[1]), fmaxf(top[2], top[3])};
    for (int r = 0; r < 2; ++r) max_[r] = fmaxf(max_[r], row_top[r]);

    // One branch skips all of the rare cases.
    const bool moved =
        __any_sync(kAllLanes, Outgrows(row_top[0], 0) | Outgrows(row_top[1], 1) | huge_ | force);
    if (moved) Follow(row_top, rescale);
    if (kExact || (moved && huge_)) {
      const float shift[2] = {Shift(0), Shift(1)};
      // The subtraction must not fuse with a product that ends the mod, or it would not give 0 for
      // the reference itself.
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = __fsub_rn(scores[i], shift[i / 2 % 2]);
    }

    float sums[4] = {sum_[0], 0, sum_[1], 0};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = FastExp2(fmaf(scores[i], ToExponent(), offset_[i / 2 % 2]));
      sums[i % 4] = i == 1 || i == 3 ? scores[i] : sums[i % 4] + scores[i];
    }
    sum_[0] = sums[0] + sums[1];
    sum_[1] = sums[2] + sums[3];
    return moved;
  }

  // Makes all of the row's results NaN, if any of its four lanes asks.
  void Poison(int r) { sum_[r] = NotANumber(); }

  // The score whose weight is 1.
  float reference(int r) const { return reference_[r]; }

  RowSummary Finish(int r) const {
    return {reference_[r] * unit_, QuadSum(sum_[r]), QuadMax(max_[r]) * unit_};
  }

 private:
  static constexpr float kSlack = 4;
  // Past this exponent the FMA's rounded offset would cost accuracy, and at last overflow, as with
  // an additive mask of -1e9. Such rows subtract their reference first.
  static constexpr float kHuge = 256;

  float ToExponent() const { return unit_ * kLog2E; }

  bool Outgrows(float top, int r) const { return (top - reference_[r]) * ToExponent() > kSlack; }

  // What is subtracted from a row's scores before the FMA.
  float Shift(int r) const {
    const bool huge = kExact || fabsf(reference_[r] * ToExponent()) > kHuge;
    return huge & (reference_[r] != -Infinity()) ? reference_[r] : 0;
  }

  void Follow(const float (&lane_top)[2], float (&rescale)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float top = QuadMax(lane_top[r]);
      const bool grew = Outgrows(top, r);
      rescale[r] = FastExp2(grew ? (reference_[r] - top) * ToExponent() : 0);
      sum_[r] *= rescale[r];
      reference_[r] = grew ? top : reference_[r];
      offset_[r] = grew ? (Shift(r) - top) * ToExponent() : offset_[r];
    }
    huge_ = __any_sync(kAllLanes, (Shift(0) != 0) | (Shift(1) != 0));
  }

  float unit_;
  float reference_[2];
  float offset_[2];
  // The maximum and the sum cover only this lane's columns.
  float max_[2];
  float sum_[2];
  int huge_;
};

}  // namespace kcd
