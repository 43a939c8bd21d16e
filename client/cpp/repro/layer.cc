#include "client/cpp/repro/layer.h"

namespace kcd::client {

Compiler WithRepros(Compiler inner, std::shared_ptr<const repro::Recorder> recorder) {
  return [inner = std::move(inner), recorder = std::move(recorder)](
             const v1::CompileKernelRequest& request,
             const Hooks& hooks) -> absl::StatusOr<std::string> {
    absl::StatusOr<std::string> artifact;
    KCD_RETURN_IF_ERROR(recorder->Compile(request, hooks, [&] {
      artifact = inner(request, hooks);
      return artifact.status();
    }));
    return artifact;
  };
}

}  // namespace kcd::client
