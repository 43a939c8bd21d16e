// The result of planning a request.

#pragma once

#include <string>
#include <vector>

#include "kcd/v1/artifact.pb.h"
#include "kernels/plan/knobs.h"

namespace kcd {

struct PlannedKernel {
  // The artifact without what a compiler adds. Each module has only `name` and `inputs`, whose
  // options leave out the architecture. `provenance` has only `request`, `kcd_version` and
  // `settings`.
  v1::Artifact artifact;
  std::vector<std::string> warnings;
  // The knobs that the planner declared under the request's `configuration`.
  std::vector<Knob> knobs;
};

}  // namespace kcd
