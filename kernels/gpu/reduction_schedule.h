// Chooses how a reduction shares its rows among threads and blocks. A row is all the elements that
// fold into one result, however they lie in memory.

#pragma once

#include <cstddef>
#include <vector>

#include "kernels/fused/schedule.h"
#include "kernels/gpu/runs.h"

namespace kcd::gpu {

enum class Form : uint8_t {
  // Runs lie along the row, and a team's threads are neighbours.
  kRow,
  // Runs lie across the rows, so each lane has its own, and neighbouring threads have the next.
  kColumn,
  // As a pointwise tile, for inputs that lie across the rows in two ways. No thread shares a row.
  kTiled,
  // A column form whose steps are squares, for operands of which some lie along the rows.
  kMixed,
};

// How a block's threads are laid over the rows.
struct Geometry {
  Form form = Form::kRow;
  int width = 1;
  int slots = 1;
  int threads = kThreads;
  // The threads that share a row.
  int team = 1;

  bool HasSquares() const { return form == Form::kTiled || form == Form::kMixed; }
  int Teams() const { return threads / team; }
  // The rows that a thread works on at once.
  int RowsOfThread() const {
    return form == Form::kRow ? 1 : form == Form::kTiled ? width * slots : width;
  }
};

// Some dimensions of a schedule that follow each other.
struct Dimensions {
  size_t first = 0;
  size_t end = 0;

  template <class T>
  std::span<const T> Of(const std::vector<T>& all) const {
    return std::span(all).subspan(first, end - first);
  }
};

struct ReductionSchedule : fused::Schedule {
  Geometry geometry;
  // The reduced dimensions come first in the row form, and last in the others.
  Dimensions reduced;
  Dimensions kept;
  // The kept dimensions that column sums run over, which are not among `kept`. A team then takes
  // one such row after another.
  Dimensions crossed;

  // A team takes `slots` runs of a row in each step.
  SymInt row_steps;
  // A row is one step, and so stays in registers from pass to pass.
  bool resident = false;
  // Otherwise these streams wait in shared memory.
  std::vector<size_t> stashed;

  // The blocks that share a row, each with `part_steps` steps: either a cluster, or a split with a
  // launch for each pass. With column sums, they are the blocks that share the crossed rows.
  SymInt parts = 1;
  SymInt part_steps;
  int cluster = 1;
  bool split = false;
  // Inputs that come from a cache are loaded with the others, and not when a pass needs them.
  bool loads_all_ahead = false;
  // In a split, how the launches that only merge the parts' states are laid out.
  Geometry merging;
  // As in ir::Kernel.
  int resident_blocks = 0;

  bool Crosses() const { return crossed.end > crossed.first; }
  // The runs or squares along each dimension.
  std::vector<SymInt> Steps(const Geometry& of) const;
  SymInt Blocks(const Geometry& of) const;
  int StashBytesPerStep(const fused::Body& body) const;
};

ReductionSchedule ChooseReductionSchedule(fused::Problem& problem, PlanBuilder& plan);

}  // namespace kcd::gpu
