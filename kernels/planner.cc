#include "kernels/planner.h"

#include "base/version.h"
#include "kernels/attention/attention.h"
#include "kernels/attention/masking/builder.h"
#include "kernels/fused/request.h"
#include "kernels/fused_planner.h"
#include "kernels/plan/operands.h"
#include "kernels/plan/plan_builder.h"
#include "kernels/program/program.h"
#include "kernels/source/source.h"
#include "proto/support/kind.h"
#include "proto/support/target.h"

namespace kcd {
namespace {

absl::Status PlanFused(const v1::CompileKernelRequest& request, const Operands& operands,
                       PlanBuilder& plan) {
  FusedPlanner planner(plan);
  if (request.has_program()) return program::PlanProgram(request, operands, plan, planner);
  fused::Problem problem{.captures = Captures(plan)};
  KCD_RETURN_IF_ERROR(fused::ReadProblem(request, operands, plan, problem));
  KCD_RETURN_IF_ERROR(planner.Add(problem, request.has_reduction()));
  planner.Launch();
  return absl::OkStatus();
}

absl::Status PlanFamily(const v1::CompileKernelRequest& request, const Operands& operands,
                        PlanBuilder& plan) {
  switch (request.kernel_case()) {
    case v1::CompileKernelRequest::kAttention:
      return attention::PlanAttention(request, operands, plan);
    case v1::CompileKernelRequest::kBuildBlockMask:
      return attention::PlanBlockMaskBuilder(request, operands, plan);
    case v1::CompileKernelRequest::kPointwise:
    case v1::CompileKernelRequest::kReduction:
    case v1::CompileKernelRequest::kProgram:
      return PlanFused(request, operands, plan);
    default:
      return InvalidArgument(
          "the request names no kernel; set `attention`, `pointwise`, `reduction`, `program` or "
          "`source`");
  }
}

absl::StatusOr<PlannedKernel> Plan(const v1::CompileKernelRequest& request,
                                   const Operands& operands, const Target& target) {
  KCD_ASSIGN_OR_RETURN(Knobs knobs, Knobs::Parse(request.configuration()));
  if (request.has_source()) {
    KCD_RETURN_IF_ERROR(knobs.Check());
    return source::PlanSource(request.source(), operands, target);
  }
  PlanBuilder plan(target, std::move(knobs));
  KCD_RETURN_IF_ERROR(PlanFamily(request, operands, plan));
  return std::move(plan).Finish();
}

}  // namespace

absl::StatusOr<PlannedKernel> PlanKernel(const v1::CompileKernelRequest& request) {
  const absl::StatusOr<Target> target = ParseTarget(request.target());
  KCD_RETURN_IF_ERROR(At("target", target.status()));
  if (target->IsHost() && !TraitsOf(request).runs_on_host &&
      request.kernel_case() != v1::CompileKernelRequest::KERNEL_NOT_SET) {
    return InvalidArgument(
        "target: the host runs only `pointwise`, `reduction` and `program` requests; name a GPU, "
        "such as sm_90a");
  }
  KCD_ASSIGN_OR_RETURN(const Operands operands, ReadOperands(request));

  KCD_ASSIGN_OR_RETURN(PlannedKernel planned, Plan(request, operands, *target));

  v1::Provenance& provenance = *planned.artifact.mutable_provenance();
  provenance.set_kcd_version(std::string(kVersion));
  *provenance.mutable_request() = request;
  provenance.mutable_request()->clear_call();
  provenance.mutable_request()->set_target(target->Name());
  return planned;
}

}  // namespace kcd
