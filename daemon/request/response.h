// A planned request and its compiled code, as the response that the caller gets.

#pragma once

#include <span>

#include "daemon/request/request_planner.h"

namespace kcd {

// There is a delivery for each module. The response holds the first failure among them, or else the
// artifact.
absl::StatusOr<v1::CompileKernelResponse> AssembleResponse(const PlannedRequest& planned,
                                                           std::span<const Delivery> deliveries);

v1::CompileKernelResponse ResponseFromImport(const PlannedRequest& planned,
                                             const v1::Artifact& imported);

}  // namespace kcd
