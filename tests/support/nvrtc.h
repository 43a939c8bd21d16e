// Compiles a planned module with the real NVRTC, in the test's own process.

#pragma once

#include <string>

#include "base/status.h"
#include "kcd/v1/artifact.pb.h"

namespace kcd::test {

struct Compiled {
  // A cubin, or PTX if the inputs ask for that.
  std::string image;
  // With ptxas's report of registers, stack and spills.
  std::string log;
};

// A compile that fails is INVALID_ARGUMENT, with the log as its message.
absl::StatusOr<Compiled> CompileWithNvrtc(const v1::ModuleInputs& inputs,
                                          const std::string& target);

}  // namespace kcd::test
