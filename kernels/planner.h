// Turns a request into CUDA sources and a launch plan. Pure: it does no I/O, and any thread may
// call it.

#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "kcd/v1/artifact.pb.h"
#include "kcd/v1/request.pb.h"
#include "kernels/plan/knobs.h"

namespace kcd {

struct PlannedKernel {
  // All but what a compiler adds. Each module has only `name` and `inputs`, whose options leave out
  // the architecture. `provenance` has only `request`, `kcd_version` and `settings`.
  v1::Artifact artifact;
  std::vector<std::string> warnings;
  // What `configuration` can set, given what it has set.
  std::vector<Knob> knobs;
};

// INVALID_ARGUMENT, with the place and the cure, for a request that is wrong or past a limit.
// It ignores `request.call`, and does not look for unknown fields.
absl::StatusOr<PlannedKernel> PlanKernel(const v1::CompileKernelRequest& request);

}  // namespace kcd
