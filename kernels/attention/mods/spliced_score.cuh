// Stands for any short ScoreMod (mods.h) in a kernel that is compiled to PTX once. The mod's own
// PTX, from score_routines.cuh, is then inlined there, so a new mod costs only the assembling.

#pragma once

#include "kernels/device/scalar_types.cuh"

namespace kcd {

// The bytes of a Head, a Row or a Column. ptxas drops the words that a mod leaves unused.
struct SplicedTerms {
  uint32 words[4];
};

#define KCD_WORDS(constraint, terms)                                                  \
  constraint(terms.words[0]), constraint(terms.words[1]), constraint(terms.words[2]), \
      constraint(terms.words[3])

template <class Captures, bool kHasVaryingFaults, bool kHasUnitSlope>
struct SplicedScore {
  using Head = SplicedTerms;
  using Row = SplicedTerms;
  using Column = SplicedTerms;
  struct Site {
    float slope;
    float* address;
  };
  // The forward pass reads `faults`, and the backward pass `slope`.
  struct Result {
    float value;
    int faults;
    float slope;
    Site sites[1];
  };
  static constexpr bool kPresent = true;
  static constexpr bool kFaultsVary = kHasVaryingFaults;
  static constexpr bool kUnitSlope = kHasUnitSlope;
  static constexpr int kSites = 0;

  static constexpr bool Moves(int) { return false; }
  static int2 TableHead(const Captures&, int, int) { return {}; }

  static Head AtHead(const Captures&, int b, int h) {
    Head head;
    asm("kcd_inline kcd_routine_head %0, %1, %2, %3, %4, %5;"
        : KCD_WORDS("=r", head)
        : "r"(b), "r"(h));
    return head;
  }

  static Row AtRow(const Captures&, const Head& head, int q_idx) {
    Row row;
    asm("kcd_inline kcd_routine_row %0, %1, %2, %3, %4, %5, %6, %7, %8;"
        : KCD_WORDS("=r", row)
        : KCD_WORDS("r", head), "r"(q_idx));
    return row;
  }

  static Column AtColumn(const Captures&, const Head& head, int kv_idx) {
    Column column;
    asm("kcd_inline kcd_routine_column %0, %1, %2, %3, %4, %5, %6, %7, %8;"
        : KCD_WORDS("=r", column)
        : KCD_WORDS("r", head), "r"(kv_idx));
    return column;
  }

  static Result At(const Captures&, const Head& head, const Row& row, const Column& column,
                   int distance, float product, float scale, float) {
    Result result = {};
    asm("kcd_inline kcd_routine_score %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, "
        "%14, %15, %16;"
        : "=f"(result.value), "=r"(result.faults)
        : KCD_WORDS("r", head), KCD_WORDS("r", row), KCD_WORDS("r", column), "r"(distance),
          "f"(product), "f"(scale));
    result.slope = op::BitCast<float>(result.faults);
    return result;
  }
};

#undef KCD_WORDS

}  // namespace kcd
