#include "client/cpp/bundle/used_artifacts.h"

#include "client/cpp/runtime/plan_check.h"

namespace kcd::client {

void UsedArtifacts::Note(const v1::CompileKernelRequest& request, const std::string& artifact,
                         const std::shared_ptr<const Compiler>& source) {
  // Roughly what the table adds to each.
  constexpr size_t kOverhead = 192;
  if (uses_.contains(artifact)) return;
  const bool whole = artifact_bytes_ + artifact.size() <= limit_;
  auto bytes = std::make_shared<const std::string>(whole ? artifact : request.SerializeAsString());
  if (uses_.contains(*bytes)) return;
  size_t& total = whole ? artifact_bytes_ : request_bytes_;
  if (total + bytes->size() > limit_) {
    overflowed_ = true;
    return;
  }
  total += bytes->size() + kOverhead;
  uses_.emplace(*bytes, Use{bytes, whole ? nullptr : source});
}

absl::Status UsedArtifacts::ForEach(const Hooks& hooks,
                                    const std::function<absl::Status(v1::Artifact)>& take) const {
  if (overflowed_) {
    return absl::ResourceExhaustedError(fmt::format(
        "this process has used more kernels than it keeps a list of ({} MiB of requests); export "
        "the daemon's cache with `kcdctl bundle export`",
        limit_ >> 20));
  }
  for (const auto& [bytes, use] : uses_) {
    KCD_RETURN_IF_ERROR(hooks.Poll());
    std::string fetched;
    if (use.source) {
      v1::CompileKernelRequest request;
      request.ParseFromString(*use.bytes);
      KCD_ASSIGN_OR_RETURN(fetched, (*use.source)(request, {.interrupted = hooks.interrupted}));
    }
    KCD_ASSIGN_OR_RETURN(v1::Artifact artifact, DecodeAndCheck(use.source ? fetched : bytes));
    KCD_RETURN_IF_ERROR(take(std::move(artifact)));
  }
  return absl::OkStatus();
}

}  // namespace kcd::client
