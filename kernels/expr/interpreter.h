// Evaluates a Graph on the CPU, slowly and as exactly as it can. It folds constants, and is the
// oracle of the tests, so it shares no code with the device headers.

#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/expr/graph.h"

namespace kcd::expr {

// The result of a kCast.
Number Convert(Number value, DType from, DType to);

// The result of any operation but a leaf, kLoad or kCast. `dtype` is that of its last argument.
Number Evaluate(Op op, DType dtype, std::span<const Number> args);

// One element of a tensor in memory.
Number ReadElement(const void* element, DType dtype);

struct Inputs {
  // The value of a kVariable, kScalar, kSize or kStride.
  std::function<Number(const Node&)> leaf;
  // The element at an offset from the first.
  std::function<Number(int tensor, int64_t offset)> load;
};

// The values of `wanted`.
std::vector<Number> Interpret(const Graph& graph, std::span<const NodeId> wanted,
                              const Inputs& inputs);

}  // namespace kcd::expr
