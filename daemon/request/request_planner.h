#pragma once

#include <vector>

#include "daemon/pool/job.h"
#include "daemon/settings/settings.h"
#include "daemon/toolchain/host_toolchain.h"
#include "daemon/toolchain/toolchain.h"
#include "daemon/toolchain/toolkit_headers.h"

namespace kcd {

// A request, as all that this daemon has to compile for it and may do with the result.
struct PlannedRequest {
  // It lacks only what the compiler makes of each module.
  v1::Artifact artifact;
  std::vector<std::string> warnings;
  v1::CallOptions options;
  // Of each module. There are none if the daemon has no compiler for it, and this then says why.
  std::vector<Digest> keys;
  absl::Status no_compiler;

  bool users_source = false;
  // Its modules may be shared through the remote cache.
  bool remote = false;
  // The same bytes will always get the same response, from whomever they come.
  bool repeatable = true;
};

// Whether its code is the user's own, and not kcd's.
bool IsUsersSource(const v1::CompileKernelRequest& request);

// Runs the planners of kernels/, and fits their result to this daemon's compilers and rules. Any
// thread may call it, and it may block.
class RequestPlanner {
 public:
  RequestPlanner(const Settings& settings, const Toolchain& toolchain,
                 HostToolchain& host_toolchain, ToolkitHeaders& headers)
      : settings_(settings),
        toolchain_(toolchain),
        host_toolchain_(host_toolchain),
        headers_(headers) {}

  // `from_owner` is as Caller::owner.
  absl::StatusOr<PlannedRequest> Plan(const v1::CompileKernelRequest& request,
                                      bool from_owner) const;

  // The job that compiles one of its modules. It keeps `planned` alive.
  Job JobFor(const std::shared_ptr<const PlannedRequest>& planned, int module) const;

 private:
  absl::Status ChooseCompiler(const Target& target, PlannedRequest& planned) const;
  absl::Status AdmitSource(bool from_owner, PlannedRequest& planned) const;

  const Settings& settings_;
  const Toolchain& toolchain_;
  HostToolchain& host_toolchain_;
  ToolkitHeaders& headers_;
};

}  // namespace kcd
