// The MaskMod (mods.h) and MaskBounds (mask_bounds.h) of every band (band.h).

#pragma once

#include "kernels/attention/mods/interval.cuh"

namespace kcd {

template <class Captures>
struct BandMask {
  struct Head {};
  struct Row {
    int position;
    template <class Visit>
    void Each(Visit visit) {
      visit(position);
    }
  };
  using Column = Row;
  struct Result {
    bool value;
    int faults;
  };
  static constexpr bool kLight = true;
  static constexpr bool kShort = true;
  static constexpr bool kHasCostlyTerms = false;

  static Head AtHead(const Captures&, int, int) { return {}; }
  static Row AtRow(const Captures&, const Head&, int q_idx) { return {q_idx}; }
  static Column AtColumn(const Captures&, const Head&, int kv_idx) { return {kv_idx}; }
  static Result At(const Captures& captures, const Head&, const Row& row, const Column& column) {
    const int distance = column.position - row.position;
    return {captures.band_first <= distance && distance < captures.band_end, 0};
  }
};

template <class Captures>
struct BandBounds {
  using Mod = BandMask<Captures>;
  struct Result {
    interval::Interval value;
    interval::Interval faults;
  };
  static constexpr int kRowTerms = 1;
  static constexpr int kColumnTerms = 1;

  static void RowTerms(const typename Mod::Row& from, long long* terms) { *terms = from.position; }
  static void ColumnTerms(const typename Mod::Row& from, long long* terms) {
    RowTerms(from, terms);
  }
  static Result Over(const Captures& captures, const typename Mod::Head&,
                     const interval::Interval* rows, const interval::Interval* columns) {
    using namespace interval;
    const Interval distance = {columns->low - rows->high, columns->high - rows->low};
    return {
        Min(Le(Exactly(captures.band_first), distance), Lt(distance, Exactly(captures.band_end))),
        Exactly(0)};
  }
};

}  // namespace kcd
