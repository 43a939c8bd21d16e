// The kinds of kernel that override something of KindTools.

#pragma once

#include "kernels/tools/tools.h"

namespace kcd::tools {

const KindTools& ForAttention();
const KindTools& ForBlockMasks();
// Pointwise kernels and reductions.
const KindTools& ForFusedKernels();
const KindTools& ForPrograms();

}  // namespace kcd::tools
