// Prints one kernel of the IR as C++, for NVRTC or for the host's compiler.

#pragma once

#include <set>
#include <string>
#include <vector>

#include "kernels/ir/kernel.h"
#include "kernels/plan/parameter_struct.h"

namespace kcd::ir {

struct CppKernel {
  // A struct named `Params`.
  ParameterStruct params;
  // The statements of a function inside namespace kcd, in which `params` is that struct and `block`
  // is the block's index. On the host, `arguments` points to the launch's second parameter.
  std::string body;
  // The #include lines that it needs.
  std::set<std::string> includes;
};

// Those of NVRTC that such code needs.
std::vector<std::string> GpuOptions();

// The plan's target decides the dialect.
CppKernel RenderCpp(const Kernel& kernel, PlanBuilder& plan);

}  // namespace kcd::ir
