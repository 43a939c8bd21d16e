#include "kernels/pointwise/pointwise.h"

#include <limits>

#include "kernels/pointwise/source.h"

namespace kcd::pointwise {

absl::Status PlanPointwise(const Problem& problem, PlanBuilder& plan) {
  const Body& body = problem.body;
  const Schedule schedule =
      ChooseSchedule(problem.sizes, problem.kept, problem.streams, body.Instructions(), plan);
  KCD_RETURN_IF_ERROR(
      plan.Require(schedule.blocks <= std::numeric_limits<int32_t>::max(),
                   "the result has {} elements, more than one launch can cover; split it",
                   {Product(problem.sizes)}));

  ParameterStruct params(plan, "Params");
  problem.captures.AddMembers(body.graph, body.Roots(), params);
  const uint32_t module =
      plan.AddModule("pointwise", WriteSource(body, schedule, params, plan), {}, CompileOptions());
  plan.Launch({.module = module,
               .symbol = std::string(kSymbol),
               .grid = {schedule.blocks},
               .block = {kThreads},
               .parameters = {params.Recipe()}});

  plan.Setting("walk", schedule.tiled ? "tiled" : "flat");
  AddSettings(schedule, plan);
  return absl::OkStatus();
}

}  // namespace kcd::pointwise
