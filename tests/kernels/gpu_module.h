// A GPU's module, made ready to run on the CPU.

#pragma once

#include <functional>
#include <span>
#include <string>

#include "base/status.h"
#include "kcd/v1/artifact.pb.h"
#include "tests/kernels/machine.h"

namespace kcd::test {

// A shared object, built from CUDA source that may include the device headers.
absl::StatusOr<void*> CompileForHost(const std::string& source);

struct SimulatedKernel {
  // Runs the thread that the machine is at.
  std::function<void(Machine&, const void* parameter, std::span<char> shared)> run;
  // Whether its threads may wait for each other.
  bool cooperative = false;
};

// It runs what a GPU would get. So PTX is joined with the routines that NVRTC compiles, and is
// interpreted. A module that has none is built by the host's compiler.
absl::StatusOr<SimulatedKernel> KernelOf(const v1::Artifact& artifact, const v1::Launch& launch);

}  // namespace kcd::test
