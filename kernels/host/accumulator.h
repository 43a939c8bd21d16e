// How a host kernel folds its rows. The order depends on the sizes alone, so results have the same
// bits with any number of threads. A thread may add millions of floats in a row, whose rounding
// errors would add up, so sums of float32 go on in float64.

#pragma once

#include "kernels/fused/folding.h"
#include "kernels/host/loops.h"

namespace kcd::host {

// One fold's state for each of a task's rows.
class Accumulator {
 public:
  // `rows` is an int32.
  Accumulator(fused::KernelBuilder& builder, const HostSchedule& schedule,
              const fused::Folded& fold, Value rows);

  // It takes each element of a step by Add, and then EndStep. EndRow follows the last step.
  void Add(Value i, Value element, Value position) const;
  void EndStep(Value length) const;
  void EndRow() const;
  // For a scan, in place of those: gives the sums of a step's elements, which replace them.
  void Scan(ir::Array elements, Value length) const;

  const fused::States& states() const { return states_; }
  Value Result(Value i) const;

 private:
  fused::KernelBuilder* b_;
  bool by_row_;
  fused::States states_;
  // Where runs lie along the row: the states of one run's elements.
  std::optional<fused::States> run_;
};

}  // namespace kcd::host
