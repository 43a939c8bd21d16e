// How a host kernel folds its rows. The order depends on the sizes alone, so results have the same
// bits with any number of threads. A thread may add millions of floats in a row, whose rounding
// errors would add up, so a sum of float32 goes on in float64 after every few terms.

#pragma once

#include "kernels/fused/folding.h"
#include "kernels/host/loops.h"

namespace kcd::host {

// One fold's state for each of a task's rows. With `by_row`, `row` is the one that a run lies in.
class Accumulator {
 public:
  // `rows` is an int32. It may share the elements of one of `others`, which take the same steps.
  Accumulator(fused::KernelBuilder& builder, const HostSchedule& schedule,
              const fused::Folded& fold, Value rows, std::span<const Accumulator> others);

  // It takes each element of a step, in all the rows, by Add, and then EndStep. EndRows follows the
  // last step. `trip` counts the steps from 0, and `length` is that of their runs.
  void Add(Value row, Value i, Value element, Value position) const;
  void EndStep(Value trip, Value length) const;
  void EndRows() const;
  // For a scan, in place of those: gives the sums of a run's elements, which replace them.
  void Scan(Value row, ir::Array elements, Value length) const;

  const fused::States& states() const { return states_; }
  Value Result(Value row) const;

 private:
  // In the precision of `states_`.
  fused::State Widened(fused::State state) const;
  // Merges `count` states of `folding`, in a tree, and widens that.
  fused::State Tree(const fused::Folding& folding, int count,
                    const std::function<fused::State(int64_t n)>& get) const;
  // Each row's recent state joins its own, and starts again.
  void Flush() const;

  fused::KernelBuilder* b_;
  const HostSchedule* s_;
  Value rows_;
  // In the elements' own precision.
  fused::Folding narrow_;
  fused::States states_;
  // With `by_row`, the states of one step's elements. Otherwise, for a sum that goes on in float64,
  // those of each row's latest elements.
  std::optional<fused::States> recent_;
  bool shares_recent_ = false;
  // With `by_row`, several for each row, of which each takes its share of every run.
  std::optional<fused::States> lanes_;
};

}  // namespace kcd::host
