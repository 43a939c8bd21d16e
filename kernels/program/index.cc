#include "kernels/program/index.h"

#include <algorithm>

namespace kcd::program {

SymInt Index::Last(std::span<const SymInt> sizes) const {
  SymInt last = offset;
  for (size_t axis = 0; axis < steps.size(); ++axis) {
    if (!steps[axis].Is(0)) last = last + steps[axis] * (sizes[axis] - 1);
  }
  return last;
}

bool Same(const Index& a, const Index& b) {
  return a.IsLinear() && b.IsLinear() && a.offset.example() == b.offset.example() &&
         Same(a.steps, b.steps) && Same(a.offset, b.offset);
}

bool Same(const Position& a, const Position& b) {
  return std::ranges::equal(a, b, [](const Index& x, const Index& y) { return Same(x, y); });
}

Frame Frame::Whole(const Shape& shape, std::span<const int> reduced_dims) {
  const auto axes = std::ranges::count_if(shape, [](SymInt size) { return !size.Is(1); });
  Frame frame{.at = Position(shape.size(), Index::Constant(0, axes))};
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    if (shape[dim].Is(1)) continue;
    frame.at[dim].steps[frame.sizes.size()] = 1;
    frame.sizes.push_back(shape[dim]);
    frame.reduced.push_back(std::ranges::count(reduced_dims, dim) != 0);
  }
  return frame;
}

Frame Frame::After(const Split& split) const {
  const int axis = split.axis;
  Frame frame = *this;
  frame.sizes.insert(frame.sizes.begin() + axis, sizes[axis] / split.inner);
  frame.sizes[axis + 1] = split.inner;
  frame.reduced.insert(frame.reduced.begin() + axis, reduced[axis]);
  for (Index& index : frame.at) {
    index.steps.insert(index.steps.begin() + axis, index.steps[axis] * split.inner);
  }
  return frame;
}

Frame Frame::Part(int axis, SymInt start, SymInt count) const {
  Frame frame = *this;
  frame.sizes[axis] = Known(count);
  const bool vanishes = frame.sizes[axis].Is(1);
  for (Index& index : frame.at) {
    index.offset = index.offset + index.steps[axis] * start;
    if (vanishes) index.steps.erase(index.steps.begin() + axis);
  }
  if (vanishes) {
    frame.sizes.erase(frame.sizes.begin() + axis);
    frame.reduced.erase(frame.reduced.begin() + axis);
  }
  return frame;
}

std::optional<Division> Divide(const Index& index, SymInt divisor, const Frame& frame,
                               std::optional<Split>& split) {
  const size_t axes = frame.sizes.size();
  Division result{Index::Constant(index.offset / divisor, axes),
                  Index::Constant(index.offset % divisor, axes)};
  for (size_t axis = 0; axis < axes; ++axis) {
    const SymInt step = index.steps[axis];
    const SymInt size = frame.sizes[axis];
    if (step.Is(0)) continue;
    if (Same(step, divisor)) {
      result.quotient.steps[axis] = 1;
    } else if (step % divisor == 0) {
      result.quotient.steps[axis] = step / divisor;
    } else if (step * (size - 1) < divisor) {
      result.remainder.steps[axis] = step;
    } else {
      if (divisor % step == 0 && size % (divisor / step) == 0) {
        split = {static_cast<int>(axis), divisor / step};
      }
      return std::nullopt;
    }
  }
  if (result.remainder.Last(frame.sizes) >= divisor) return std::nullopt;
  return result;
}

Cut CutAt(const Index& index, SymInt boundary, const Frame& frame) {
  const auto axis =
      std::ranges::max_element(index.steps, {}, &SymInt::example) - index.steps.begin();
  Index rest = index;
  rest.steps[axis] = 0;
  // The first step that reaches the boundary, though neither part may be empty.
  SymInt place = CeilDiv(boundary - rest.Last(frame.sizes), index.steps[axis]);
  if (place < 1) place = 1;
  if (place >= frame.sizes[axis]) place = frame.sizes[axis] - 1;
  return {static_cast<int>(axis), place};
}

}  // namespace kcd::program
