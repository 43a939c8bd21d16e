// Where in a tensor each element of a kernel lies.
//
// A kernel walks a frame of axes. A coordinate that is linear in those axes lets a tensor be read
// as a stream, in vectors. Most index maps can be made linear by refining the frame: a reshape by
// splitting an axis in two, and a join by cutting the frame into parts.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/program/tensor_graph.h"

namespace kcd::program {

// offset + the sum of steps[axis] * axis + extra. No offset or step is negative.
struct Index {
  SymInt offset;
  // One for each axis of the frame.
  std::vector<SymInt> steps;
  // An integer node of the kernel's own graph, or -1 in an index that is linear.
  NodeId extra = -1;
  // `extra` is a sum of multiples of these.
  std::vector<SymInt> units;

  static Index Constant(SymInt value, size_t axes) { return {value, Shape(axes)}; }
  bool IsLinear() const { return extra < 0; }
  // The greatest value of the linear part, for axes of these sizes.
  SymInt Last(std::span<const SymInt> sizes) const;
};

// One index for each dimension of a tensor. That of a dimension of size 1 is 0.
using Position = std::vector<Index>;

// As Same for sizes. An index that is not linear equals no other.
bool Same(const Index& a, const Index& b);
bool Same(const Position& a, const Position& b);

// Asks for an axis to become two, of which the second has `inner` steps.
struct Split {
  int axis = 0;
  SymInt inner;
};

// Asks for the frame to become two, of which the first has the first `place` steps of the axis.
struct Cut {
  int axis = 0;
  SymInt place;
  // The join that needs it.
  NodeId variable = -1;
};

// All or part of a kernel's shape. No axis has size 1, and they follow the shape's dimensions.
struct Frame {
  std::vector<SymInt> sizes;
  std::vector<bool> reduced;
  // In the kernel's shape.
  Position at;

  static Frame Whole(const Shape& shape, std::span<const int> reduced_dims);
  Frame After(const Split& split) const;
  // `count` steps of the axis, from `start`.
  Frame Part(int axis, SymInt start, SymInt count) const;
};

// A linear index as `quotient * divisor + remainder`, where both are linear too.
struct Division {
  Index quotient;
  Index remainder;
};
// Gives nothing if there are no such two. `split` is then set if that would help.
std::optional<Division> Divide(const Index& index, SymInt divisor, const Frame& frame,
                               std::optional<Split>& split);

// The cut that takes a linear index nearest to lying on one side of `boundary`, which it crosses.
Cut CutAt(const Index& index, SymInt boundary, const Frame& frame);

}  // namespace kcd::program
