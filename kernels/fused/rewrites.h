// Changes to a problem that keep its results within their documented errors.

#pragma once

#include "kernels/fused/problem.h"

namespace kcd::fused {

// If the innermost dimension is kept, has a few elements and merges with no other, each thread
// takes all of it: the body is repeated for each element, and the dimension is gone. The next one
// can then be moved in vectors. Call it before any schedule is chosen.
void UnrollShortDimension(Problem& problem);

// The rest suit a GPU, and need Stream::per_row.

// Sums of exp(x - c), where c comes of a maximum, and of (x - mean)², are worked out from
// folds that do not need c. A softmax's or a norm's statistics then take one pass over memory.
void FoldOnline(Body& body);

// Divides once a row, not once an element, wherever the quotient is about to be rounded to 16 bits.
void ShareDivisions(Body& body);

}  // namespace kcd::fused
