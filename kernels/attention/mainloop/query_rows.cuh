// The state of one warp's 16 queries, except for their output. It takes fragments of Q K' through
// the user's mods and the softmax.
//
// Needs the generated Params, Captures, mods and constants (key_walk.cc).

#pragma once

#include "kernels/attention/mainloop/dropout.cuh"
#include "kernels/attention/mainloop/softmax.cuh"
#include "kernels/attention/masking/find_mask.cuh"
#include "kernels/device/fragment.cuh"

namespace kcd {

using Softmax = OnlineSoftmax<sizeof(Element) == 4>;

// Each method is for the whole warp, and `r` picks one of a lane's two rows. Queries past the last
// are computed like any other, and then dropped.
class QueryRows {
 public:
  QueryRows(const Params& params, const Captures& captures)
      : params_(params), captures_(captures) {}

  // Starts on 16 consecutive queries of one head.
  void Start(int b, int h, int first_query) {
    Start(b, {h, h}, {first_query + FragmentRow(0), first_query + FragmentRow(1)});
    gap_ = 8;
    if constexpr (kDropout) stream_ = StreamOfHead(*params_.dropout_seed, b, h);
    if (kHoldsMaskTerms) masks_ = {captures_, b, h, query_[0]};
  }

  void Start(int b, const int (&h)[2], const int (&query)[2]) {
    b_ = b;
    gap_ = query[1] - query[0];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      h_[r] = h[r];
      query_[r] = query[r];
      heads_[r] = ScoreMod::AtHead(captures_, b, h[r]);
      rows_[r] = ScoreMod::AtRow(captures_, heads_[r], query[r]);
      faults_[r] = 0;
    }
    float unit = ScoreMod::kPresent ? 1 : params_.scale;
    if constexpr (kScalesKeys) {
      // An ordinary positive scale costs nothing as a part of the softmax's unit.
      const float scale = ScaleIn(params_.key_scale);
      const bool folds = !ScoreMod::kPresent && scale > 0x1p-40F && scale < 0x1p40F;
      unit *= folds ? scale : 1;
      key_scale_ = folds ? 1 : scale;
    }
    softmax_.Reset(unit);
  }

  int b() const { return b_; }
  Sequence sequence() const { return {params_, b_}; }
  int h(int r) const { return h_[r]; }
  int query(int r) const { return query_[r]; }
  bool exists(int r) const { return query_[r] < sequence().queries(); }
  Softmax& softmax() { return softmax_; }

  // The mask of rows that are consecutive queries. Keys from `end_key` on are masked too. `partial`
  // is what the map says of the tile.
  template <int kKeys>
  FragmentMask Mask(int first_key, int end_key, bool partial) {
    if (!kHoldsMaskTerms) masks_ = {captures_, b_, h_[0], query_[0]};
    return Noted(masks_.Find<kKeys>(params_, captures_, first_key, end_key, partial));
  }

  // The mask of rows that may belong to any queries and heads.
  template <int kKeys>
  FragmentMask Mask(int first_key, int end_key, MapWord blocks) {
    const MaskMod::Head heads[2] = {MaskMod::AtHead(captures_, b_, h_[0]),
                                    MaskMod::AtHead(captures_, b_, h_[1])};
    const MaskMod::Row rows[2] = {MaskMod::AtRow(captures_, heads[0], query_[0]),
                                  MaskMod::AtRow(captures_, heads[1], query_[1])};
    return Noted(FragmentMask::Of<kKeys>(blocks, end_key - first_key, [&](int r, int column) {
      return MaskMod::At(captures_, heads[r], rows[r],
                         MaskMod::AtColumn(captures_, heads[r], first_key + column));
    }));
  }

  // `mask` is read only if `masked`. A fault counts only where it keeps the score.
  template <int kCount, class Table = NoTable>
  void ModifyAndMask(float (&scores)[kCount], int first_key, bool masked, const FragmentMask& mask,
                     const Table& table = {}) {
    if (kScalesKeys && __any_sync(kAllLanes, key_scale_ != 1))
      ScaleRows(scores, {key_scale_, key_scale_});
    int faults[2] = {};
    // A second copy of the mod is slow to compile, but spares full tiles a test for each score.
    if (ScoreMod::kFaultsVary && masked) {
      Modify(scores, first_key, mask, table, faults);
    } else if (ScoreMod::kPresent) {
      Modify(scores, first_key, FragmentMask::All(), table, faults);
    }
    if (masked) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = mask.Keeps(i) ? scores[i] : -Infinity();
      for (int r = 0; r < 2; ++r) faults[r] = mask.KeepsAny<kCount>(r) ? faults[r] : 0;
    }
    for (int r = 0; r < 2; ++r) faults_[r] |= faults[r];
  }

  // Zeroes the elements whose weights dropout drops, in rows that are consecutive queries. Finish
  // scales the rest.
  template <int kCount>
  void Drop(float (&fragment)[kCount], int first_key) const {
    if constexpr (kDropout) {
#pragma unroll
      for (int first = 0; first < kCount; first += 8) {
        const auto draws = stream_.At<false>(query_[0], first_key + FragmentColumn(first));
#pragma unroll
        for (int i = first; i < first + 8; ++i) {
          fragment[i] = draws.Keeps(i, params_.dropout_threshold) ? fragment[i] : 0;
        }
      }
    }
  }

  // Makes the rows' results NaN, for a fault that is reported elsewhere.
  void Poison() {
    for (int r = 0; r < 2; ++r) softmax_.Poison(r);
  }

  // Reports the row's faults, and gives the state of its softmax, which they make NaN.
  RowSummary Summarise(int r) {
    if (exists(r) && faults_[r] != 0) {
      ReportFaults(captures_, faults_[r]);
      softmax_.Poison(r);
    }
    return softmax_.Finish(r);
  }

  // What a float8 value is multiplied by.
  float ValueScale() const { return kScalesValues ? ScaleIn(params_.value_scale) : 1; }

  // What a row's sum of weighted values is multiplied by, apart from the softmax's own factor.
  float OutputScale() const { return (kDropout ? params_.dropout_scale : 1) * ValueScale(); }

  // Summarises both rows, writes their lse and max_scores, and gives the factors that normalise
  // their outputs.
  void Finish(float (&factors)[2]) {
    RowSummary both[2] = {Summarise(0), Summarise(1)};
    for (int r = 0; r < 2; ++r) {
      const float fade = kHasSinks ? both[r].AddSink(params_.sinks.At(0, h_[r], 0)) : 1;
      factors[r] = both[r].Factor() * fade * OutputScale();
    }
    // Two lanes of the four write one row each.
    const bool second = Lane() % 2 != 0;
    const RowSummary row = second ? both[1] : both[0];
    const int h = second ? h_[1] : h_[0];
    const int query = second ? query_[1] : query_[0];
    const RowRange place = sequence().Queries(h, query);
    if (place.first < place.end && Lane() % 4 < 2) {
      if (params_.lse.data != nullptr) params_.lse.At(place) = row.Lse<sizeof(Element) == 4>();
      if (kWritesMax) params_.max_scores.At(place) = row.Max();
    }
  }

 private:
  // Whether the queries' terms are kept from Start on, or worked out for each tile that is masked.
  static constexpr bool kHoldsMaskTerms = MaskMod::kHasCostlyTerms && kHasSpareRegisters;

  // All of a warp's rows share a head of keys.
  float ScaleIn(const RowView& scales) const {
    return scales.At(b_, h_[0] / params_.heads_per_key_head, 0);
  }

  // Without lists, the kernel that mapped the tiles has reported the mask's faults.
  FragmentMask Noted(const FragmentMask& mask) {
    for (int r = 0; kHasLists && r < 2; ++r) faults_[r] |= mask.faults[r];
    return mask;
  }

  template <int kCount, class Table>
  void Modify(float (&scores)[kCount], int first_key, const FragmentMask& counted,
              const Table& table, int (&faults)[2]) const {
    const int first_distance = first_key + FragmentColumn(0) - query_[0];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int r = i / 2 % 2;
      const ScoreMod::Result result = ScoreMod::At(
          captures_, heads_[r], rows_[r],
          ScoreMod::AtColumn(captures_, heads_[r], first_key + FragmentColumn(i)),
          first_distance + (ColumnInLane(i) - r * gap_), scores[i], params_.scale, table(i));
      scores[i] = result.value;
      faults[r] |= counted.Keeps(i) ? result.faults : 0;
    }
  }

  const Params& params_;
  const Captures& captures_;
  int b_;
  int h_[2];
  int query_[2];
  // The difference of the two queries. As a constant, it lets the rows share what is computed from
  // a distance.
  int gap_;
  ScoreMod::Head heads_[2];
  ScoreMod::Row rows_[2];
  RowMasks<true> masks_;
  int faults_[2];
  Softmax softmax_;
  DropoutStream stream_;
  // What is left of the keys' scale for the scores to be multiplied by.
  float key_scale_;
};

}  // namespace kcd
