// Checks an artifact before anything follows its indices. It may come from any file or daemon.

#pragma once

#include <string_view>

#include "base/status.h"
#include "kcd/v1/artifact.pb.h"

namespace kcd::client {

// FAILED_PRECONDITION if the plan is too new for this launcher, and DATA_LOSS if it breaks a rule
// of kcd/v1/plan.proto. The binder and the launcher take only artifacts that pass.
absl::Status CheckArtifact(const v1::Artifact& artifact);

// From the bytes of a file or a response.
absl::StatusOr<v1::Artifact> DecodeAndCheck(std::string_view bytes);

}  // namespace kcd::client
