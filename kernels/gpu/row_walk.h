// Which elements each thread of a reduction takes.
//
// A team of threads shares a row, and goes along it in steps. A block's index picks its rows, and
// its part picks its steps.

#pragma once

#include <vector>

#include "kernels/gpu/reduction_schedule.h"
#include "kernels/gpu/team.h"
#include "kernels/gpu/tiles.h"

namespace kcd::gpu {

class RowWalk {
 public:
  // With column sums, `trip` counts the rows that the team has taken before these.
  RowWalk(fused::KernelBuilder& builder, const ReductionSchedule& schedule,
          const Geometry& geometry, const Team& team, Value trip);

  // The first element of each of the thread's rows. They exist only where `condition` holds.
  Runs Heads(Value condition) const;
  // Which of the thread's rows an element of any of these runs is in.
  Value RowOf(Value slot, Value lane) const;
  // A number for each row of the problem, from 0, given its head.
  Value RowNumber(const Spot& head, Value lane) const;

  Runs Step(Value step) const;
  // The square of a step, in a form that has them.
  Values Square(Value step) const;
  // The first part takes those of a schedule that has them.
  Runs Strays() const;
  // Where the first team stores the block's column sums.
  Runs ColumnSums() const;

 private:
  void Place(Values& at, Dimensions dims, Value number) const;
  Spot InRow(Value step, Value slot) const;

  fused::KernelBuilder& b_;
  const ReductionSchedule& s_;
  Geometry g_;
  const Team& team_;
  std::vector<SymInt> steps_;
  // The coordinates of the thread's first row, with 0 in the reduced dimensions.
  Values row_;
  Value row_exists_;
};

}  // namespace kcd::gpu
