// The flags that give operands, such as --in NAME=FILE.npy and --scalar NAME=VALUE.

#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "client/cli/support/elements.h"
#include "client/cpp/runtime/operands.h"

namespace kcd::cli {

using Assignments = std::map<std::string, std::string>;

// Splits each NAME=TEXT of `flag`, where NAME must be among `names`.
absl::StatusOr<Assignments> ParseAssignments(std::string_view flag,
                                             const std::vector<std::string>& given,
                                             const std::vector<std::string>& names);

// What --scalar gives for `name`.
absl::StatusOr<client::Number> ParseNumber(const std::string& name, const std::string& given);

// A .npy file, converted to `dtype`.
absl::StatusOr<Array> ReadArray(const std::string& path, DType dtype);

}  // namespace kcd::cli
