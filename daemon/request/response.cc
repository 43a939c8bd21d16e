#include "daemon/request/response.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/text.h"
#include "kernels/source/source.h"
#include "proto/support/artifact_file.h"

namespace kcd {
namespace {

// The rest are in the log.
constexpr int kMostWarnings = 100;

bool IsCheaper(v1::ServedFrom one, v1::ServedFrom other) {
  constexpr std::array kByCost = {v1::SERVED_FROM_MEMORY, v1::SERVED_FROM_DISK,
                                  v1::SERVED_FROM_REMOTE, v1::SERVED_FROM_JOINED,
                                  v1::SERVED_FROM_COMPILED};
  return std::ranges::find(kByCost, one) < std::ranges::find(kByCost, other);
}

// What a user should know of a compiled module. The front end's remarks on generated code are not
// among that: they stay in the log.
void AddWarnings(const v1::Module& module, bool users_source, v1::CompileKernelResponse& response) {
  for (const v1::KernelResources& kernel : module.kernels()) {
    // A few words, which stay in the L1 cache, are not worth a user's attention.
    if (kernel.spill_store_bytes() <= 128) continue;
    response.add_warnings(fmt::format(
        "the kernel {} spills {} bytes of registers, which slows it; {} may not", kernel.symbol(),
        kernel.spill_store_bytes(), users_source ? "simpler code" : "a simpler expression"));
  }
  std::istringstream log(module.log());
  for (std::string line; response.warnings_size() < kMostWarnings && std::getline(log, line);) {
    if ((users_source && line.find("): warning") != line.npos) ||
        line.starts_with("ptxas warning") ||
        (line.starts_with("ptxas") && line.find("Performance Loss") != line.npos)) {
      response.add_warnings(Printable(line));
    }
  }
}

v1::CompileKernelResponse WithPlannersWarnings(const PlannedRequest& planned) {
  v1::CompileKernelResponse response;
  for (const std::string& warning : planned.warnings) response.add_warnings(warning);
  return response;
}

}  // namespace

absl::StatusOr<v1::CompileKernelResponse> AssembleResponse(const PlannedRequest& planned,
                                                           std::span<const Delivery> deliveries) {
  v1::CompileKernelResponse response = WithPlannersWarnings(planned);
  v1::Artifact artifact = planned.artifact;
  v1::ServedFrom costliest = v1::SERVED_FROM_MEMORY;
  for (int i = 0; i < artifact.modules_size(); ++i) {
    const auto& [outcome, from] = deliveries[i];
    if (const auto* status = std::get_if<absl::Status>(&outcome)) return *status;
    if (const auto* failure = std::get_if<v1::CompileFailure>(&outcome)) {
      *response.mutable_failure() = *failure;
      response.set_served_from(from);
      return response;
    }
    v1::Module& module = *artifact.mutable_modules(i);
    if (!module.MergeFromString(*std::get<Blob>(outcome))) {
      return absl::InternalError("a compiled module does not parse; clear the daemon's cache");
    }
    module.set_key(Hex(planned.keys[i]));
    AddWarnings(module, planned.users_source, response);
    costliest = std::max(costliest, from, IsCheaper);
  }
  if (planned.users_source) source::FillInSymbol(artifact);
  response.set_artifact(EncodeArtifact(artifact));
  response.set_served_from(costliest);
  return response;
}

v1::CompileKernelResponse ResponseFromImport(const PlannedRequest& planned,
                                             const v1::Artifact& imported) {
  v1::CompileKernelResponse response = WithPlannersWarnings(planned);
  if (!planned.no_compiler.ok()) {
    response.add_warnings(Printable(
        fmt::format("this kernel is from an imported bundle, and lacks any later fix, since {}",
                    Message(planned.no_compiler))));
  }
  response.set_artifact(EncodeArtifact(imported));
  response.set_served_from(v1::SERVED_FROM_DISK);
  return response;
}

}  // namespace kcd
