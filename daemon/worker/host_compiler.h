// Runs the system's C++ compiler, for the host target.

#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "daemon/worker/frames.pb.h"

namespace kcd::worker {

struct CompilerRun {
  bool succeeded = false;
  // Both of its streams.
  std::string output;
};

// In `folder`, and with an environment that is the same everywhere. One that runs past `limit` is
// killed, and is DEADLINE_EXCEEDED.
absl::StatusOr<CompilerRun> RunCompiler(const std::filesystem::path& compiler,
                                        std::vector<std::string> arguments,
                                        const std::filesystem::path& folder,
                                        std::optional<std::chrono::seconds> limit = std::nullopt);

// A report that is `compiled`, with a shared object, or `rejected`. It leaves `scratch` as it was.
Report CompileForHost(const std::filesystem::path& compiler, const v1::ModuleInputs& inputs,
                      const std::filesystem::path& scratch);

}  // namespace kcd::worker
