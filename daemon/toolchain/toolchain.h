#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "cache/store.h"
#include "daemon/worker/frames.pb.h"
#include "proto/support/target.h"

namespace kcd {

// See Module.key in artifact.proto.
Digest ModuleKey(const v1::ModuleInputs& inputs, const std::string& target,
                 const v1::Compiler& compiler);

// The one GPU compiler that a daemon serves. Any thread may call the const methods.
class Toolchain {
 public:
  // Fingerprints the files that a worker loaded. `memo` spares reading those that are unchanged.
  static absl::StatusOr<Toolchain> Identify(const worker::Hello& hello, Store& memo);

  const v1::Compiler& compiler() const { return compiler_; }
  // It is empty if there is no nvJitLink.
  const v1::Compiler& assembler() const { return assembler_; }
  const std::vector<std::string>& targets() const { return targets_; }

  // Whether workers can read no file but the toolchain's.
  bool hides_files() const { return landlock_; }
  // As GetStatusResponse.sandbox.
  std::string Sandbox() const;

  // INVALID_ARGUMENT, with the GPUs that it knows, unless ParseTarget takes `target`.
  absl::Status CheckSpelling(const std::string& target) const;
  // FAILED_PRECONDITION unless it can compile for this target and this driver, which may be 0.
  absl::Status CheckServes(const Target& target, uint32_t driver_version) const;

  // PTX needs a newer driver than a cubin does.
  uint32_t ptx_driver_version() const { return ptx_driver_version_; }
  absl::Status CheckServesPtx(uint32_t driver_version) const;

  // Whether its files still hold what was fingerprinted. Reads them only if they were touched.
  bool IsStillInstalled();

  // Whether a worker loaded the files as they were when they were last checked, and is as confined.
  bool IsLoadedBy(const worker::Hello& hello) const;

 private:
  Toolchain() = default;

  v1::Compiler compiler_;
  v1::Compiler assembler_;
  std::vector<int> architectures_;
  std::vector<std::string> targets_;
  std::vector<worker::LoadedFile> files_;
  std::vector<worker::LoadedFile> assembler_files_;
  uint32_t ptx_driver_version_ = 0;
  bool landlock_ = false;
  bool seccomp_ = false;
};

}  // namespace kcd
