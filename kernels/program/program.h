// Plans a program (docs/programs.md): its kernels, their order, and the memory between them.
//
// A program is text, and not a list of nodes, so that it has the language's one set of rules, its
// errors have a place, and people can write it. On a GPU, pointwise kernels that do not wait for
// each other share a launch, as far as 4 kB of parameters hold them.

#pragma once

#include "base/status.h"
#include "kcd/v1/request.pb.h"
#include "kernels/fused/problem.h"
#include "kernels/program/grouping.h"

namespace kcd::program {

// Plans single kernels for the plan's target.
class KernelPlanner {
 public:
  virtual ~KernelPlanner() = default;

  virtual Abilities abilities() const = 0;
  // The kernels that are added between two calls of Launch must not depend on each other.
  virtual absl::Status Add(fused::Problem& problem, bool reduces) = 0;
  // Adds the steps that are still missing. Returns how many kernels those that were added make,
  // where some that share a launch are one.
  virtual int Launch() = 0;
};

absl::Status PlanProgram(const v1::CompileKernelRequest& request, const Operands& operands,
                         PlanBuilder& plan, KernelPlanner& planner);

}  // namespace kcd::program
