#include "kernels/fused_planner.h"

#include <utility>

#include "kernels/fused/rewrites.h"
#include "kernels/gpu/pointwise.h"
#include "kernels/gpu/reduction.h"
#include "kernels/host/host.h"
#include "kernels/ir/module.h"
#include "kernels/product/product.h"

namespace kcd {

program::Abilities FusedPlanner::abilities() const {
  if (plan_.target().IsHost()) return {.scatters_in_order = true};
  return {.longest_resident_row = fused::kLongestResidentRow,
          .multiplies = product::Serves(plan_.target())};
}

absl::Status FusedPlanner::Add(fused::Problem& problem, bool reduces) {
  if (plan_.target().IsHost() || reduces || problem.products) ++launched_;
  if (problem.products) return product::PlanProduct(problem, plan_);
  UnrollShortDimension(problem);
  if (plan_.target().IsHost()) return host::PlanForHost(problem, plan_);
  if (reduces) return gpu::PlanReduction(problem, plan_);
  KCD_ASSIGN_OR_RETURN(ir::Kernel kernel, gpu::PlanPointwise(problem, plan_));
  pointwise_.push_back(std::move(kernel));
  return absl::OkStatus();
}

int FusedPlanner::Launch() {
  const int together = ir::LaunchTogether("pointwise", pointwise_, plan_);
  pointwise_.clear();
  return together + std::exchange(launched_, 0);
}

}  // namespace kcd
