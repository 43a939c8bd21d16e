// Reverse-mode differentiation of a TensorGraph.

#pragma once

#include <span>

#include "kernels/program/tensor_graph.h"

namespace kcd::program {

// The sum of seeds[i] * d outputs[i] / d input. `input` is a float variable, and the result has its
// shape and its ComputeType. Each seed has its output's shape.
//
// The result is made of ordinary nodes, so it can be differentiated again, and the gradients of
// several inputs share their work.
Array Gradient(std::span<const Array> outputs, std::span<const Array> seeds, const Array& input);

}  // namespace kcd::program
