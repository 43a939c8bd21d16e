#pragma once

#include <cstddef>
#include <string_view>

#include "base/status.h"
#include "kcd/v1/request.pb.h"

namespace kcd {

inline constexpr size_t kMaxRequestBytes = size_t{64} << 20;

absl::Status CheckRequestSize(size_t bytes);

// A request from the wire. INVALID_ARGUMENT unless this build understands all of it: a field or an
// enum value that was ignored would make another kernel than the caller asked for.
absl::StatusOr<v1::CompileKernelRequest> DecodeRequest(std::string_view bytes);

// INVALID_ARGUMENT, with its path, for the first unknown field or enum value at any depth.
absl::Status CheckAllKnown(const google::protobuf::Message& message);

// FAILED_PRECONDITION if the caller cannot run a plan of the version `needed`.
absl::Status CheckPlanVersion(uint32_t needed, const v1::CallOptions& options);

}  // namespace kcd
