// Lists the configurations of a request that are worth timing. Pure, as planning is.

#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "base/status.h"
#include "kcd/v1/request.pb.h"

namespace kcd {

inline constexpr size_t kMaxCandidates = 24;

// Gives the default configuration, which is "", and then those that differ from it in one knob, in
// two, and so on. It leaves out any that the planner refuses, or that gives the same kernel as an
// earlier one. `cancelled` is asked before each plan.
absl::StatusOr<std::vector<std::string>> ListCandidates(
    v1::CompileKernelRequest request, const std::function<bool()>& cancelled = nullptr);

}  // namespace kcd
