// The mask of a warp's fragment of one tile: worked out from the lists and the mod, or stored.
//
// Needs kMasksAreStored and kMaskIsBand, and what sequence.cuh and fragment_mask.cuh do.

#pragma once

#include "kernels/attention/common/sequence.cuh"
#include "kernels/attention/masking/pooled_mask.cuh"

namespace kcd {

// The place of one lane's bits in the stored masks: a word that they fill exactly.
template <int kColumns>
class MaskSlot {
 public:
  MaskSlot(const StoredMasks& masks, int b, int h, int row, unsigned first_column)
      : word_(reinterpret_cast<Word*>(masks.Rows(b, h, row)) + first_column / kColumns * 32 +
              Lane()) {}

  void Store(const FragmentMask& mask) const {
    *word_ = mask.rows[0] | static_cast<Word>(mask.rows[1]) << kRowBits;
  }

  FragmentMask Load() const {
    const Word word = *word_;
    return {{static_cast<unsigned>(word), static_cast<unsigned>(word >> kRowBits)}};
  }

 private:
  static constexpr int kRowBits = kColumns / 4;
  using Word = typename op::UnsignedOf<2 * kRowBits / 8>::Type;

  Word* word_;
};

// The masks of a warp's 16 consecutive rows of one head, which are queries if kColumnsAreKeys and
// else keys. Each method is for the whole warp.
template <bool kColumnsAreKeys>
class RowMasks {
 public:
  RowMasks() = default;

  // `row` is the first of this lane's two rows.
  RowMasks(const Captures& captures, int b, int h, int row)
      : b_(b),
        h_(h),
        row_(row),
        head_(MaskMod::AtHead(captures, b, h)),
        rows_{TermsAt<!kColumnsAreKeys>(captures, head_, row),
              TermsAt<!kColumnsAreKeys>(captures, head_, row + 8)} {
    if constexpr (MaskMod::kHasCostlyTerms) fresh_ = FreshGroups(rows_);
  }

  // Columns from `end_column` on are masked, and so are rows past the last key. `partial` is what
  // the map says of the tile. The result's faults matter only where rows are queries and there are
  // lists. With pooled_mask.cuh, each row gets the faults of all the warp's existing queries.
  template <int kColumns, class Params>
  FragmentMask WorkOut(const Params& params, const Captures& captures, int first_column,
                       int end_column, bool partial) const {
    const int first_row = row_ & ~15;
    const int existing = end_column - first_column;
    const MapWord blocks =
        ReadBlocks<kColumnsAreKeys>(params, b_, h_, first_row, first_column, partial);
    const auto at_column = [&](int column) {
      return TermsAt<kColumnsAreKeys>(captures, head_, first_column + column);
    };
    const auto mod = [&](const auto& row, const auto& column) {
      if constexpr (kColumnsAreKeys) {
        return MaskMod::At(captures, head_, row, column);
      } else {
        return MaskMod::At(captures, head_, column, row);
      }
    };

    FragmentMask mask;
    if constexpr (kMaskIsBand) {
      mask = FragmentMask::OfBand<kColumns, kColumnsAreKeys>(blocks, existing, captures, row_,
                                                             first_column);
    } else if constexpr (MaskMod::kHasCostlyTerms && kColumns >= 32) {
      constexpr bool kFindsFaults = kColumnsAreKeys && kHasLists;
      mask = PoolMask<kColumns>(blocks, kFindsFaults ? params.queries - first_row : 0, existing,
                                rows_, fresh_, at_column, mod);
      if (kFindsFaults) {
        mask.faults[0] = __reduce_or_sync(kAllLanes, mask.faults[0] | mask.faults[1]);
        mask.faults[1] = mask.faults[0];
      }
    } else {
      // A short mod is unrolled, since a loop would cost it time, and the backward kernels have no
      // register to spare for a loop.
      constexpr bool kUnrolls = kColumnsAreKeys ? MaskMod::kShort : MaskMod::kLight;
      constexpr int kRun = kUnrolls || kColumns < 32 ? kColumns / 4 : 8;
      mask = FragmentMask::Of<kColumns, kRun>(
          blocks, existing, [&](int r, int column) { return mod(rows_[r], at_column(column)); });
    }
    for (int r = 0; !kColumnsAreKeys && r < 2; ++r) {
      mask.rows[r] = row_ + 8 * r < Sequence(params, b_).keys() ? mask.rows[r] : 0;
    }
    return mask;
  }

  // As WorkOut, but loads the mask if it is stored. The tile must be one that the map calls
  // partial, or that reaches past an end.
  template <int kColumns, class Params>
  FragmentMask Find(const Params& params, const Captures& captures, int first_column,
                    int end_column, bool partial) const {
    if constexpr (kMasksAreStored) {
      if (end_column == 0) return {};
      return MaskSlot<kColumns>(params.masks, b_, h_, row_, first_column).Load();
    } else {
      return WorkOut<kColumns>(params, captures, first_column, end_column, partial);
    }
  }

 private:
  template <bool kOfKey>
  static auto TermsAt(const Captures& captures, const MaskMod::Head& head, int position) {
    if constexpr (kOfKey) {
      return MaskMod::AtColumn(captures, head, position);
    } else {
      return MaskMod::AtRow(captures, head, position);
    }
  }

  int b_;
  int h_;
  int row_;
  MaskMod::Head head_;
  decltype(TermsAt<!kColumnsAreKeys>({}, {}, 0)) rows_[2];
  unsigned fresh_;
};

}  // namespace kcd
