// Hands fused kernels to the planner of their target, and launches them.

#pragma once

#include <vector>

#include "base/status.h"
#include "kernels/fused/problem.h"
#include "kernels/ir/kernel.h"
#include "kernels/program/program.h"

namespace kcd {

class FusedPlanner : public program::KernelPlanner {
 public:
  explicit FusedPlanner(PlanBuilder& plan) : plan_(plan) {}

  program::Abilities abilities() const override;
  absl::Status Add(fused::Problem& problem, bool reduces) override;
  int Launch() override;

 private:
  PlanBuilder& plan_;
  // A GPU's pointwise kernels wait here, to share a launch.
  std::vector<ir::Kernel> pointwise_;
  int launched_ = 0;
};

}  // namespace kcd
