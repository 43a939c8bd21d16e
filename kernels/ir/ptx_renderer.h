// Prints one kernel of the IR as PTX, which means the same as its C++ (cpp_renderer.h).

#pragma once

#include "kernels/ir/ptx_scalars.h"

namespace kcd::ir {

// What a module must declare for the kernels' shared memory.
inline constexpr std::string_view kSharedDeclaration =
    ".extern .shared .align 16 .b8 kcd_shared[];\n";

// Whether the kernel may be printed so. Only the C++ compiler cuts long code into functions, and
// shares work between one angle's sine and cosine, or among the phases of a transposition.
bool SuitsPtx(const Kernel& kernel);

// `parameters` are those of its C++, and `block` is its Intrinsic::kBlock.
void RenderPtx(const Kernel& kernel, const Target& target, PtxParameters parameters,
               const Operand& block, PtxWriter& out);

}  // namespace kcd::ir
