// The C++ of the IR's intrinsics, which both renderers use.

#pragma once

#include <string>
#include <string_view>

#include "kernels/ir/kernel.h"

namespace kcd::ir {

// On older GPUs, Intrinsic::kOverlapLaunches does nothing.
inline constexpr int kFirstToOverlapLaunches = 90;

struct Spelling {
  // "{}" stands for all the arguments.
  std::string_view call;
  // Under kernels/, or empty.
  std::string_view header;
};

Spelling SpellingOf(Intrinsic intrinsic);

// For a Spelling::header that is not empty.
std::string IncludeLine(std::string_view header);

}  // namespace kcd::ir
