#include "daemon/request/request_planner.h"

#include "daemon/request/request_check.h"
#include "daemon/store/remote_cache.h"
#include "kernels/planner.h"
#include "kernels/source/tree.h"

namespace kcd {

bool IsUsersSource(const v1::CompileKernelRequest& request) { return request.has_source(); }

absl::StatusOr<PlannedRequest> RequestPlanner::Plan(const v1::CompileKernelRequest& request,
                                                    bool from_owner) const {
  KCD_RETURN_IF_ERROR(toolchain_.CheckSpelling(request.target()));
  KCD_ASSIGN_OR_RETURN(PlannedKernel kernel, PlanKernel(request));
  PlannedRequest planned{.artifact = std::move(kernel.artifact),
                         .warnings = std::move(kernel.warnings),
                         .options = request.call(),
                         .users_source = IsUsersSource(request)};
  const v1::Artifact& artifact = planned.artifact;
  KCD_RETURN_IF_ERROR(CheckPlanVersion(artifact.plan_version(), planned.options));
  KCD_ASSIGN_OR_RETURN(const Target target, ParseTarget(artifact.target()));
  planned.remote = !planned.options.no_cache() && SharesModules(settings_, target);
  planned.no_compiler = ChooseCompiler(target, planned);
  if (planned.users_source) KCD_RETURN_IF_ERROR(AdmitSource(from_owner, planned));
  if (!planned.no_compiler.ok()) return planned;

  for (const v1::Module& module : artifact.modules()) {
    planned.keys.push_back(
        ModuleKey(module.inputs(), artifact.target(), artifact.provenance().compiler()));
  }
  return planned;
}

Job RequestPlanner::JobFor(const std::shared_ptr<const PlannedRequest>& planned, int module) const {
  const v1::ModuleInputs& inputs = planned->artifact.modules(module).inputs();
  Job job{.key = planned->keys[module],
          .target = planned->artifact.target(),
          .inputs = {planned, &inputs},
          .no_cache = planned->options.no_cache(),
          .remote = planned->remote,
          .users_source = planned->users_source,
          .name = planned->artifact.modules(module).name()};
  if (const std::string& planned_with = inputs.toolkit_headers(); !planned_with.empty()) {
    job.key_holds = [this, planned_with] { return headers_.Fingerprint() == planned_with; };
  }
  return job;
}

absl::Status RequestPlanner::ChooseCompiler(const Target& target, PlannedRequest& planned) const {
  v1::Compiler& compiler = *planned.artifact.mutable_provenance()->mutable_compiler();
  if (!target.IsHost()) {
    compiler = toolchain_.compiler();
    for (v1::Module& module : *planned.artifact.mutable_modules()) {
      if (!module.inputs().has_assembly()) continue;
      module.mutable_inputs()->mutable_assembly()->set_assembler(
          toolchain_.assembler().fingerprint());
    }
    return toolchain_.CheckServes(target, planned.options.driver_version());
  }
  // The host's compiler may be upgraded under a running daemon, which only planning notices.
  planned.repeatable = false;
  KCD_ASSIGN_OR_RETURN(compiler, host_toolchain_.Identify(target));
  for (v1::Module& module : *planned.artifact.mutable_modules()) {
    AddOwnOptions(compiler, *module.mutable_inputs());
  }
  return absl::OkStatus();
}

absl::Status RequestPlanner::AdmitSource(bool from_owner, PlannedRequest& planned) const {
  const bool confined = toolchain_.hides_files();
  if (!confined && !from_owner && !settings_.allow_unconfined_source) {
    return absl::PermissionDeniedError(
        "this host has no Landlock, so CUDA source could read the daemon's files, and only its own "
        "user may send any; use a daemon of your own, or have this one started with "
        "--allow-unconfined-source");
  }
  v1::ModuleInputs& inputs = *planned.artifact.mutable_modules(0)->mutable_inputs();
  if (inputs.ptx()) {
    planned.no_compiler.Update(toolchain_.CheckServesPtx(planned.options.driver_version()));
    planned.artifact.mutable_provenance()->mutable_compiler()->set_min_driver_version(
        toolchain_.ptx_driver_version());
  }
  if (source::MayReachToolkit(inputs)) inputs.set_toolkit_headers(headers_.Fingerprint());
  planned.repeatable = confined && inputs.toolkit_headers().empty();
  return absl::OkStatus();
}

}  // namespace kcd
