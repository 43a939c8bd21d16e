// Chooses which elements each block of a host kernel takes.
//
// Dimensions come innermost first, in two groups. A run is up to `run` elements that follow each
// other in the inner group. A task takes one row if runs lie along the rows, and else one run of
// rows, and goes along them in steps: all, or those of one part if the rows are split. A pointwise
// kernel's rows have one element each.

#pragma once

#include <vector>

#include "kernels/fused/schedule.h"

namespace kcd::host {

// Of the base's members it uses `sizes`, `tiled` and `width`. A stream whose access is not kStrided
// is read or written where it lies. Any other passes through a buffer, so that every loop is
// vectorised.
struct HostSchedule : fused::Schedule {
  // Whether the inner group of dimensions is the reduced one.
  bool by_row = false;
  size_t inner_rank = 0;
  // A very long expression is compiled as scalar code, which bounds its compile time.
  bool vectorised = true;
  int run = 0;
  // A run has up to `width` elements of dimension 0, in each of up to `lines` places of
  // dimension 1. It has several lines if dimension 0 is short, or an input is transposed.
  SymInt lines = 1;
  // How many runs there are along each dimension of the inner group.
  std::vector<SymInt> runs;

  // The tasks of one part.
  SymInt groups;
  SymInt row_steps;
  // More than 1 if rows are split, and each pass is a launch.
  SymInt parts;
  SymInt tasks_per_block;
};

HostSchedule ChooseSchedule(fused::Problem& problem, PlanBuilder& plan);

}  // namespace kcd::host
