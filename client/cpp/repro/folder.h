// The folder that repros are written to. Any thread or process may use it.

#pragma once

#include <filesystem>
#include <string_view>

#include "base/status.h"
#include "client/cpp/common/options.h"
#include "client/cpp/repro/file.h"

namespace kcd::client::repro {

// Writes the repro as OCCASION-DIGEST.repro, without those inputs that the folder has no room for,
// and points latest.repro at it. To make room it removes older files that have such names, first
// those without a failure, whose occasion starts with "before", and never `spared`.
absl::StatusOr<std::filesystem::path> Keep(const Settings& settings, std::string_view occasion,
                                           Repro repro, const std::filesystem::path& spared = {});

}  // namespace kcd::client::repro
