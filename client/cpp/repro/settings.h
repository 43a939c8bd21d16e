// What the environment says about repros, and what a repro says about the environment.

#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <span>

#include "base/status.h"

namespace kcd::client::repro {

// Each does all that those before it do.
enum class Level : uint8_t { kOff, kFailures, kShrink, kBeforehand, kCheck };

struct Settings {
  Level level = Level::kFailures;
  // Empty if the user has no home.
  std::filesystem::path folder;
  uint64_t folder_bytes = uint64_t{1} << 30;
  std::chrono::nanoseconds shrink_time = std::chrono::minutes(1);
  bool ignore_non_float = false;
  bool check_all = false;

  // From KCD_REPRO_*. An error names the variable.
  static absl::StatusOr<Settings> FromEnvironment();
};

struct Variable {
  const char* name;
  // Whether a replay sets it. These take a number or a word, and name no file, program or host.
  bool replayed = false;
};

// All that a repro records. It is a list, and no pattern, so that no secret can get in.
std::span<const Variable> RecordedVariables();

}  // namespace kcd::client::repro
