// The partial results of a forward kernel that splits each row's keys among several blocks
// (parts.cuh), and the launch that joins them.

#pragma once

#include "kernels/attention/forward/outputs.h"

namespace kcd::attention {

class PartialResults {
 public:
  // There is room for `parts` of them. Without sequences, each row has `splits`. With sequences,
  // they lie by fragments of `fragment_rows`, each of which holds `packed_heads` heads.
  PartialResults(const Context& context, SymInt parts, SymInt splits, int fragment_rows = 16,
                 SymInt packed_heads = 1);

  void Describe(Kernel& kernel) const;
  void LaunchCombine(const Outputs& outputs, SymInt blocks) const;

 private:
  const Context& context_;
  SymInt splits_;
  int fragment_rows_;
  SymInt packed_heads_;
  v1::Address summaries_;
  v1::Address sums_;
};

}  // namespace kcd::attention
