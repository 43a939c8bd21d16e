#include "client/cpp/repro/variables.h"

#include <array>

namespace kcd::client::repro {

// A worker's environment is fixed but for LD_LIBRARY_PATH, so no variable of NVRTC's or of the
// host compiler's is here.
std::span<const Variable> RecordedVariables() {
  static constexpr auto kVariables = std::to_array<Variable>({
      // For a daemon that the client starts.
      {"KCD_COMPILE_TIMEOUT"},
      {"KCD_WORKER_MEMORY"},
      {"KCD_CUDA_HEADERS"},
      {"KCD_CXX"},
      {"KCD_NVRTC"},
      {"CUDA_HOME"},
      {"CUDA_PATH"},
      {"LD_LIBRARY_PATH"},
      // What may stand in for the daemon's own choice of artifact.
      {"KCD_BUNDLE"},
      {"KCD_BUNDLE_ONLY"},
      {"KCD_NO_TUNING"},
      // The driver's.
      {"CUDA_VISIBLE_DEVICES"},
      {"CUDA_DISABLE_JIT", true},
      {"CUDA_DISABLE_PTX_JIT", true},
      {"CUDA_FORCE_JIT", true},
      {"CUDA_FORCE_PTX_JIT", true},
      {"CUDA_LAUNCH_BLOCKING", true},
      {"CUDA_MODULE_LOADING", true},
      // A host kernel's threads, and which of glibc's math functions it gets.
      {"OMP_NUM_THREADS", true},
      {"GLIBC_TUNABLES"},
  });
  return kVariables;
}

}  // namespace kcd::client::repro
