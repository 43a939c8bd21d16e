// Chooses which elements each block of a host kernel takes.
//
// Dimensions come innermost first, in two groups. A run is up to `run` elements that follow each
// other in the inner group. A task takes a few rows if runs lie along the rows, and else one run of
// rows, and goes along them in steps: all, or those of one part if the rows are split. A pointwise
// kernel's rows have one element each.

#pragma once

#include <vector>

#include "kernels/fused/schedule.h"

namespace kcd::host {

inline constexpr int kWholeRun = 32;

// Of the base's members it uses `sizes`, `tiled` and `width`. A stream whose access is not kStrided
// is read or written where it lies. Any other passes through a buffer, so that every loop is
// vectorised. A stream's shift is the same all along a line, but for that of a kStrided scatter,
// which is the whole of its offset.
struct HostSchedule : fused::Schedule {
  // Whether the inner group of dimensions is the reduced one.
  bool by_row = false;
  size_t inner_rank = 0;
  // A very long expression is compiled as scalar code, which bounds its compile time.
  bool vectorised = true;
  // If not 0, a loop takes this many elements at a time, and those that are left under a mask.
  int masked_lanes = 0;
  int run = 0;
  // A run has up to `width` elements of dimension 0, in each of up to `lines` places of
  // dimension 1. It has several lines if dimension 0 is short, or an input is transposed.
  SymInt lines = 1;
  // A task has up to this many rows, and no launch's has more than `most_rows`. With `by_row` they
  // are neighbours in the first dimension of the outer group.
  SymInt rows = 1;
  int most_rows = 1;
  // A run's elements, rounded up to kWholeRun. One step of all a task's rows, at this distance from
  // each other, fits `step_elements`.
  SymInt pitch;
  int step_elements = 0;
  // Into how many pieces that cuts each dimension.
  std::vector<SymInt> pieces;

  // The tasks of one part.
  SymInt groups;
  SymInt row_steps;
  // More than 1 if rows are split, and each pass is a launch.
  SymInt parts;
  SymInt tasks_per_block;

  // Costly nodes that one pass computes and a later one reads back. Each has a buffer of
  // `kept_elements`, for all of a task's runs.
  std::vector<expr::NodeId> kept;
  int kept_elements = 0;
};

HostSchedule ChooseSchedule(fused::Problem& problem, PlanBuilder& plan);

}  // namespace kcd::host
