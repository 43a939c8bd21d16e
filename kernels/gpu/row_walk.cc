#include "kernels/gpu/row_walk.h"

#include <algorithm>

namespace kcd::gpu {

RowWalk::RowWalk(fused::KernelBuilder& builder, const ReductionSchedule& schedule,
                 const Geometry& geometry, const Team& team, Value trip)
    : b_(builder),
      s_(schedule),
      g_(geometry),
      team_(team),
      steps_(schedule.Steps(geometry)),
      row_(schedule.sizes.size(), builder.Index(0)),
      row_exists_(builder.True()) {
  if (g_.HasSquares() || s_.Crosses()) Place(row_, s_.kept, b_.BlockIndex());
  if (g_.HasSquares()) return;
  // Blocks take turns at the crossed rows, so that they move through memory together.
  const Value batch = s_.Crosses() ? trip * b_.Index(s_.parts) + b_.Part() : b_.BlockIndex();
  const Dimensions dims = s_.Crosses() ? s_.crossed : s_.kept;
  const Value number = batch * g_.Teams() + team_.Number();
  Place(row_, dims, number);
  row_exists_ = number < b_.Index(Product(dims.Of(steps_)));
  if (g_.form == Form::kColumn) row_[0] = row_[0] * g_.width;
}

void RowWalk::Place(Values& at, Dimensions dims, Value number) const {
  std::ranges::copy(b_.Unravel(number.As(s_.IndexType()), dims.Of(steps_)), &at[dims.first]);
}

Runs RowWalk::Heads(Value condition) const {
  const auto locate = [this, condition](Value slot) {
    Spot spot{row_, row_exists_};
    if (g_.form == Form::kTiled) spot = TileRuns(b_, s_, row_).Locate(slot);
    if (g_.form == Form::kMixed) {
      spot.at[0] = row_[0] * s_.tile + team_.Number() * g_.width;
      spot.exists = spot.at[0] < b_.Index(s_.sizes[0]);
    }
    spot.exists = spot.exists & condition;
    return spot;
  };
  const int width = g_.form == Form::kRow ? 1 : g_.width;
  return {b_, s_, width, g_.RowsOfThread() / width, locate};
}

Value RowWalk::RowOf(Value slot, Value lane) const {
  if (g_.form == Form::kRow) return b_.Int(0);
  return g_.form == Form::kTiled ? slot * g_.width + lane : lane;
}

Value RowWalk::RowNumber(const Spot& head, Value lane) const {
  Value number = b_.Index(0);
  for (size_t dim = s_.kept.end; dim-- > s_.kept.first;) {
    number = number * b_.Index(s_.sizes[dim]) + head.at[dim];
  }
  return number + lane;
}

Spot RowWalk::InRow(Value step, Value slot) const {
  const Value first = step * (int64_t{g_.slots} * g_.team) + team_.Member();
  const Value further = slot * g_.team;
  const int width = g_.form == Form::kRow ? g_.width : 1;
  Spot spot{row_, first + further < b_.Index(Product(s_.reduced.Of(steps_)))};
  if (s_.reduced.end - s_.reduced.first == 1) {
    spot.at[s_.reduced.first] = first;
    spot.further = further * width;
    spot.further_dim = s_.reduced.first;
  } else {
    Place(spot.at, s_.reduced, first + further);
  }
  spot.at[0] = spot.at[0] * width;
  if (s_.aligned_to) {
    const RowParts parts(b_, s_, row_);
    spot.exists = (first + further) * width < parts.covered;
    spot.at[0] = spot.at[0] + parts.head;
  }
  return spot;
}

Runs RowWalk::Step(Value step) const {
  if (g_.HasSquares()) return TileRuns(b_, s_, Square(step));
  const auto locate = [this, step](Value slot) {
    Spot spot = InRow(step, slot);
    spot.exists = spot.exists & row_exists_;
    return spot;
  };
  return {b_, s_, g_.width, g_.slots, locate};
}

Values RowWalk::Square(Value step) const {
  Values square = row_;
  Place(square, s_.reduced, step);
  return square;
}

Runs RowWalk::Strays() const {
  const auto locate = [this](Value slot) {
    const RowParts parts(b_, s_, row_);
    const Value number = (slot * g_.team + team_.Member()).As(s_.IndexType());
    Spot spot{row_, row_exists_ & (number < parts.strays) & (b_.Part() == 0)};
    spot.at[0] = parts.Stray(number);
    return spot;
  };
  return {b_, s_, 1, (RowParts::MostStrays(s_, b_.body()) + g_.team - 1) / g_.team, locate};
}

Runs RowWalk::ColumnSums() const {
  const auto locate = [this](Value slot) {
    Spot spot = InRow(b_.Index(0), slot);
    spot.at[s_.crossed.first] = b_.Part();
    spot.exists = spot.exists & (team_.Number() == 0);
    return spot;
  };
  return {b_, s_, g_.width, g_.slots, locate};
}

}  // namespace kcd::gpu
