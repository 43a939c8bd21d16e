// The gradient of a gather, which adds each element to the place that it was taken from.
//
// It needs a buffer of float32 sums, unless it takes at most 64 elements from each row, as a loss
// does, or takes them from among at most 64. A deterministic program adds in fixed point, which
// gives the same sums in any order and reads the terms twice.

#pragma once

#include <vector>

#include "kernels/program/views.h"

namespace kcd::program {

// A tensor of `shape`, each of whose elements is the sum of those of `terms` that
// Gather(result, terms.shape, from) would take from it. `terms` is not of a narrow dtype.
Array Scatter(const Array& terms, const Shape& shape, const std::vector<Coordinate>& from);

}  // namespace kcd::program
