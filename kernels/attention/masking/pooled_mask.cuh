// A fragment's mask, for a mod that does costly work on each query or key, such as a look-up.
//
// In a fragment, 8 groups of 4 lanes have different rows and the same columns, so each column's
// terms would be computed 8 times. Here a group instead takes an eighth of the columns, in every
// row, and the groups trade their bits at the end. A group's two rows are skipped if they have the
// terms of the two above them, as within one document.
//
// Each function is for a whole warp. Needs what fragment_mask.cuh does.

#pragma once

#include "kernels/attention/masking/fragment_mask.cuh"
#include "kernels/attention/mods/terms.cuh"

namespace kcd {

// Transposes a word of 8 fields of kBits across the groups: field i of group j becomes field j of
// group i.
template <int kBits>
unsigned TradeFields(unsigned word) {
#pragma unroll
  for (int apart = 1; apart < 8; apart *= 2) {
    const int shift = apart * kBits;
    // Runs of `shift` ones and zeros, in turn.
    const unsigned lower = ~0U / ((1U << shift) + 1);
    const unsigned other = __shfl_xor_sync(kAllLanes, word, 4 * apart);
    word = Lane() & 4 * apart ? (word & ~lower) | (other & ~lower) >> shift
                              : (word & lower) | (other & lower) << shift;
  }
  return word;
}

// The first lane of each group whose rows' terms are not those of the group before.
template <class Row>
unsigned FreshGroups(const Row (&rows)[2]) {
  const bool differs = DiffersFromLane(rows[0], Lane() - 4) | DiffersFromLane(rows[1], Lane() - 4);
  return (__ballot_sync(kAllLanes, differs) | 1) & 0x11111111;
}

// As FragmentMask::Of. `rows` has the terms of this lane's rows, and `fresh` their FreshGroups.
// `at_column(column)` gives the terms of a column, and `mod` takes a row's and a column's. A lane's
// faults are those of its columns, in the fragment's first `existing_rows`.
template <int kColumns, class Row, class AtColumn, class Mod>
FragmentMask PoolMask(MapWord blocks, int existing_rows, int existing_columns, const Row (&rows)[2],
                      unsigned fresh, AtColumn at_column, Mod mod) {
  constexpr int kBits = kColumns / 32;
  constexpr unsigned kEachField = (~0U >> (32 - 8 * kBits)) / ((1U << kBits) - 1);
  const int first_bit = Lane() / 4 * kBits;
  decltype(at_column(0)) columns[kBits];
#pragma unroll
  for (int i = 0; i < kBits; ++i) columns[i] = at_column(ColumnOfBit(first_bit + i));

  const MapWord existing = WithinColumns<kColumns>(blocks, existing_columns);
  FragmentMask mask = {};
#pragma unroll 1
  for (unsigned rest = blocks.partial != 0 ? fresh : 0; rest != 0; rest &= rest - 1) {
    const int group = (__ffs(rest) - 1) / 4;
    const unsigned onward = ~0U << group * kBits;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Row row = TermsOfLane(rows[r], 4 * group);
      unsigned field = 0;
#pragma unroll
      for (int i = 0; i < kBits; ++i) {
        const MaskMod::Result result = mod(row, columns[i]);
        if (result.value) field |= 1U << i;
        if ((existing.partial >> first_bit >> i & 1) && group + 8 * r < existing_rows) {
          mask.faults[r] |= result.faults;
        }
      }
      mask.rows[r] = (mask.rows[r] & ~onward) | (field * kEachField & onward);
    }
  }
  for (unsigned& row : mask.rows) row = TradeFields<kBits>(row);
  mask.Obey(existing);
  return mask;
}

}  // namespace kcd
