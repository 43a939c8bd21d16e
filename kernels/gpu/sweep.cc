#include "kernels/gpu/sweep.h"

#include <algorithm>

namespace kcd::gpu {
namespace {

using fused::Folded;
using fused::States;

// Raises each row's maximum to cover the step's elements, so that its sum is rescaled once a step.
void RaiseMaxima(fused::KernelBuilder& b, const RowWalk& walk, const Runs& runs,
                 const States& states) {
  const NodeId input = states.folding().fold().input;
  const States maxima(b, {b, b.body(), {expr::Fold::kMax, input, {input}}}, states.count());
  FoldRuns(b, walk, runs, {&maxima, 1}, /*skips=*/false);
  b.Unrolled(states.count(), [&](Value row) {
    const fused::State state = states.Read(row);
    const Value greatest = Max(state[0], maxima.Read(row)[0]);
    const Value factor = Apply(expr::Op::kExp, state[0] - fused::FiniteOrZero(greatest));
    states.Write(row, {greatest, state[1] * factor});
  });
}

}  // namespace

void FoldRuns(fused::KernelBuilder& builder, const RowWalk& walk, const Runs& runs,
              std::span<const States> all, bool skips) {
  if (all.empty()) return;
  std::vector<NodeId> roots;
  bool needs_position = false;
  for (const States& states : all) {
    const Folded& fold = states.folding().fold();
    roots.push_back(fold.input);
    needs_position |= expr::Info(fold.kind).gives_position;
    if (fold.form == Folded::Form::kExponentials) RaiseMaxima(builder, walk, runs, states);
  }
  if (needs_position) roots.push_back(builder.body().position);

  const auto fold_run = [&](Value slot, std::span<const States> into) {
    builder.Unrolled(runs.width(), [&](Value lane) {
      const Values elements = runs.Compute(roots, slot, lane);
      const Value row = walk.RowOf(slot, lane);
      for (size_t i = 0; i < into.size(); ++i) {
        into[i].Write(row, into[i].folding().Add(into[i].Read(row), elements[i], elements.back()));
      }
    });
  };
  // A selection, since the compiler would move the run's work into a branch, and not share it.
  const auto copy = [&](Value condition, std::span<const States> to, std::span<const States> from) {
    builder.Unrolled(all[0].count(), [&](Value row) {
      for (size_t i = 0; i < to.size(); ++i) {
        to[i].Write(row, fused::Either(condition, from[i].Read(row), all[i].Read(row)));
      }
    });
  };
  builder.Unrolled(runs.slots(), [&](Value slot) {
    const Value exists = runs.Locate(slot).exists;
    if (skips) return builder.If(exists, [&] { fold_run(slot, all); });
    std::vector<States> trial;
    for (const States& states : all) {
      trial.emplace_back(builder, states.folding(), states.count(), std::nullopt);
    }
    copy(builder.True(), trial, all);
    fold_run(slot, trial);
    copy(exists, all, trial);
  });
}

void ScanRuns(fused::KernelBuilder& builder, const RowWalk& walk, Team& team, Runs& runs,
              const States& carries) {
  fused::KernelBuilder& b = builder;
  const Folded& fold = carries.folding().fold();
  const bool from_end = fold.form == Folded::Form::kSuffix;
  const DType dtype = carries.folding().Identity()[0].dtype();
  const int rows = carries.count();
  const auto in_turn = [&](int count, const std::function<void(Value)>& visit) {
    b.Unrolled(count, [&](Value i) { visit(from_end ? b.Int(count - 1) - i : i); });
  };

  // First within each run, then among the team's runs of one slot, and then from slot to slot.
  const ir::Array sums = b.Private(dtype, runs.slots() * runs.width());
  const ir::Array totals = b.Private(dtype, runs.slots() * rows, /*zeroed=*/true);
  const ir::Array wholes = b.Private(dtype, runs.slots() * rows);
  b.Unrolled(runs.slots(), [&](Value slot) {
    in_turn(runs.width(), [&](Value lane) {
      const ir::Place total = totals[slot * rows + walk.RowOf(slot, lane)];
      const Value element = runs.Compute(fold.input, slot, lane).As(dtype);
      const Value sum = b.Read(total) + Select(runs.Locate(slot).exists, element, element.Int(0));
      b.Write(total, sum);
      b.Write(sums[runs.Number(slot, lane)], sum);
    });
  });
  team.Scan(totals, wholes, dtype, runs.slots() * rows, from_end);
  in_turn(runs.slots(), [&](Value slot) {
    b.Unrolled(rows, [&](Value row) {
      const Value at = slot * rows + row;
      b.Write(totals[at], carries.Read(row)[0] + b.Read(totals[at]));
      carries.Merge(row, {b.Read(wholes[at])});
    });
  });
  runs.Bind(fold.results[0], [&b, &walk, sums, totals, rows, width = runs.width()](Value slot,
                                                                                   Value lane) {
    return b.Read(totals[slot * rows + walk.RowOf(slot, lane)]) + b.Read(sums[slot * width + lane]);
  });
}

void SumColumns(const Runs& runs, std::span<const States> all) {
  if (all.empty()) return;
  std::vector<NodeId> roots;
  for (const States& states : all) roots.push_back(states.folding().fold().input);
  runs.ForEach([&](Value slot, Value lane) {
    const Values elements = runs.Compute(roots, slot, lane);
    for (size_t i = 0; i < all.size(); ++i) {
      const Value sum = all[i].Read(runs.Number(slot, lane))[0];
      all[i].Write(runs.Number(slot, lane),
                   {Select(runs.Locate(slot).exists, sum + elements[i], sum)});
    }
  });
}

}  // namespace kcd::gpu
