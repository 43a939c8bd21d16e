// The gradient of a gather, which adds each element to the place that it was taken from.

#pragma once

#include <vector>

#include "kernels/program/views.h"

namespace kcd::program {

// A tensor of `shape`, each of whose elements is the sum of those of `terms` that
// Gather(result, terms.shape, from) would take from it. `terms` is not of a narrow dtype.
Array Scatter(const Array& terms, const Shape& shape, const std::vector<Coordinate>& from);

}  // namespace kcd::program
