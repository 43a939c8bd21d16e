// Bounds on the result of a fold, in whatever order a kernel takes its row.

#pragma once

#include <functional>

#include "kernels/reference/bounds.h"

namespace kcd::reference {

// Calls its argument with the bounds of each element of a row, in order.
using Row = std::function<void(const std::function<void(const Bounds&)>&)>;

// `dtype` is that of the elements.
Bounds FoldRow(expr::Fold kind, DType dtype, const Row& row);

}  // namespace kcd::reference
