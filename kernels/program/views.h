// The index maps and folds of a TensorGraph, each with its gradient.
//
// Arguments that do not suit are the caller's bug: dimensions count from 0, and sizes fit.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/program/tensor_graph.h"

namespace kcd::program {

// 0, 1, ... as an int32 if that holds them, and else as an int64.
Array Arange(TensorGraph& graph, SymInt count);
// The same, along `dim` of `rank` dimensions whose others have size 1.
Array Coordinates(TensorGraph& graph, SymInt count, int dim, int rank);
// The product of the sizes of `dims`, 0-d and in the array's dtype.
Array Count(const Array& x, std::span<const int> dims);

Array Reshape(const Array& x, const Shape& shape);
Array Unsqueeze(const Array& x, int dim);
// Drops `dims`, which are in order and have size 1.
Array Squeeze(const Array& x, std::span<const int> dims);
Array Permute(const Array& x, std::span<const int> order);
Array Slice(const Array& x, int dim, SymInt start, SymInt count, SymInt step = 1);
Array Flip(const Array& x, int dim);
// The parts have one dtype, and differ in their size along `dim` alone. There is at least one.
Array Join(std::span<const Array> parts, int dim);
// `fill` is 0-d.
Array Pad(const Array& x, int dim, SymInt before, SymInt after, const Array& fill);

// Where a gather takes one dimension's coordinate from.
struct Coordinate {
  // The result's dimension that it equals, whose size it has,
  int dim = -1;
  // or an integer array that broadcasts to the result, and is in range.
  std::optional<Array> index;
};
// `from` has one for each of x's dimensions, and its `dim`s rise.
Array Gather(const Array& x, const Shape& shape, const std::vector<Coordinate>& from);

// What `from` says, as a definition has it. The indices are appended to `args`.
Indexed IndexedBy(const std::vector<Coordinate>& from, std::vector<Array>& args);

// Each element's sum with those before it along `dim`, or with `from_end` those after it.
Array Scan(const Array& x, int dim, bool from_end = false);
// These keep `dims`, with size 1.
Array Fold(expr::Fold kind, const Array& x, std::span<const int> dims);
Array Sum(const Array& x, std::span<const int> dims);
Array Mean(const Array& x, std::span<const int> dims);
// The gradient of a broadcast from `shape`.
Array SumTo(const Array& x, const Shape& shape);

// `value`, but with `rule` for its gradient, which goes to `sources`.
Array WithGradient(const Array& value, std::vector<Array> sources, Rule rule);
// `value`, without what only gives it a gradient or a layout.
Array Bare(Array value);
// `value`, computed once into memory.
Array Stored(const Array& value);
// `value`, as a tensor of its own for `grad`, which passes no gradient on. Each `number` from 1
// gives another.
Array Leaf(const Array& value, int number);
// `value`, but with its dimensions in `order` in memory, outermost first.
Array LaidOut(const Array& value, std::span<const int> order);
// The order that PyTorch gives a join or an upsampling of `x`: channels last, or else contiguous.
std::vector<int> MemoryFormatOf(const Array& x);

}  // namespace kcd::program
