#include "client/cpp/repro/layer.h"

#include "client/cpp/repro/recorder.h"

namespace kcd::client {

absl::StatusOr<Compiler> WithRepros(Compiler inner, const std::shared_ptr<Connection>& connection) {
  KCD_ASSIGN_OR_RETURN(auto recorder, repro::Recorder::Create(connection));
  return [inner = std::move(inner), recorder](const v1::CompileKernelRequest& request,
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
