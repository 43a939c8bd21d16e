#include "kcd/bundle.h"
#include "client/cpp/api/c_api.h"
#include "client/cpp/bundle/layer.h"

namespace kcd::client {

template <>
inline constexpr size_t kFirstSize<kcd_load_artifacts_options> = 16;

}  // namespace kcd::client

// NOLINTNEXTLINE(google-build-using-namespace): the C functions must be global to be exported.
using namespace kcd::client;

kcd_error* kcd_save_artifacts(const char* path, const kcd_hooks* hooks, size_t* artifacts) {
  return Guarded([&]() -> absl::Status {
    KCD_RETURN_IF_ERROR(NotNull("kcd_save_artifacts", {path}));
    KCD_ASSIGN_OR_RETURN(const Hooks callbacks, ReadHooks(hooks));
    KCD_ASSIGN_OR_RETURN(const size_t count, SaveArtifacts(path, callbacks));
    if (artifacts) *artifacts = count;
    return absl::OkStatus();
  });
}

kcd_error* kcd_load_artifacts(const char* path, const kcd_load_artifacts_options* options,
                              size_t* artifacts) {
  return Guarded([&]() -> absl::Status {
    KCD_RETURN_IF_ERROR(NotNull("kcd_load_artifacts", {path}));
    KCD_ASSIGN_OR_RETURN(const kcd_load_artifacts_options given, ReadStruct(options));
    // This call has no client whose options it could use.
    const bool trusted = given.trust_host_code != 0 || Options::FromEnvironment().trust_host_code;
    KCD_ASSIGN_OR_RETURN(const size_t count, LoadArtifacts(path, {.only = given.only != 0,
                                                                  .trust_host_code = trusted}));
    if (artifacts) *artifacts = count;
    return absl::OkStatus();
  });
}
