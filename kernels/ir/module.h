// Makes modules and launches of kernels.

#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/ir/kernel.h"

namespace kcd::ir {

// Adds one module, and launches of the kernels in order, as kcd_<name>_0, kcd_<name>_1 and so on.
void LaunchInTurn(const std::string& name, std::span<const Kernel> kernels, PlanBuilder& plan);

// Runs kernels that do not depend on each other, in as few launches of kcd_<name> as suit: each
// takes a range of a launch's blocks, and those with equal code share it. They have equally many
// threads and one part. Returns the number of launches.
int LaunchTogether(const std::string& name, std::span<const Kernel> kernels, PlanBuilder& plan);

// A launch of a host kernel, with the values of its Intrinsic::kArgument.
struct HostLaunch {
  SymInt blocks;
  std::vector<SymInt> arguments;
};
// `options` are the compiler's.
void LaunchOnHost(const Kernel& kernel, std::span<const HostLaunch> launches,
                  std::span<const std::string> options, PlanBuilder& plan);

}  // namespace kcd::ir
