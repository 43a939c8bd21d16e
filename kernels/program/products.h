// Matrix products in a TensorGraph.

#pragma once

#include "kernels/program/tensor_graph.h"

namespace kcd::program {

// The sums of products along the last dimension of `left` and `right`, which are [batch, rows or
// columns, terms]. The operands and the result are rounded to `dtype`, and so are the gradients.
Array Multiply(const Array& left, const Array& right, DType dtype);

// `x` as `dtype`, where the cast comes before any views that `x` is.
Array CastBeforeViews(const Array& x, DType dtype);

// What is left of a node without its views. With `in_order`, only those are taken away that keep
// all the elements in their order.
NodeId Viewed(const TensorGraph& graph, NodeId node, bool in_order = false);

}  // namespace kcd::program
