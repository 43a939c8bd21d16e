// A repro's launch: its operands, running it in this process, and checking what it wrote.

#pragma once

#include <optional>

#include "client/cpp/repro/file.h"
#include "client/cpp/runtime/layout.h"

namespace kcd::cli {

using client::repro::Failure;
using client::repro::Repro;

// Seconds after which a launch is ended with SIGALRM.
inline constexpr unsigned kLaunchLimit = 30;

absl::StatusOr<client::Layout> LayoutOf(const v1::Tensor& tensor);

// Null if the request has none of that name.
const v1::Tensor* FindTensor(const v1::CompileKernelRequest& request, const std::string& name);

// Whether the artifact was compiled from the repro's code, and serves its tensors.
bool Serves(const v1::Artifact& artifact, const Repro& repro);

// Attaches random values for the plan's inputs that have none. FAILED_PRECONDITION if that takes
// too much memory, or if random values cannot be right.
absl::Status MakeUpInputs(const v1::LaunchPlan& plan, Repro& repro);

// Runs the attached artifact, which the caller trusts, and attaches its results. Each is then among
// the request's tensors. An error is for what says nothing of the kernel, such as a missing GPU.
absl::StatusOr<std::optional<Failure>> LaunchHere(Repro& repro);

// Holds the attached results against the reference.
absl::StatusOr<std::optional<Failure>> CheckAttachedResults(const Repro& repro);

}  // namespace kcd::cli
