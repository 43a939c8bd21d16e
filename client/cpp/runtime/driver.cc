#include "client/cpp/runtime/driver.h"

#include <dlfcn.h>

#include "client/cpp/common/fork_gate.h"

namespace kcd::client::cuda {
namespace {

template <class Function>
bool Find(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  return function != nullptr;
}

absl::StatusOr<Driver> Open() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return FailedPrecondition("there is no NVIDIA driver here ({})", dlerror());

  Driver driver;
#define KCD_FIND(member, symbol, ...)                                                         \
  if (!Find(library, #symbol, driver.member)) {                                               \
    return FailedPrecondition("the NVIDIA driver lacks {}; install one for CUDA 12 or later", \
                              #symbol);                                                       \
  }
  KCD_DRIVER_FUNCTIONS(KCD_FIND)
  KCD_FIND(get_milliseconds, cuEventElapsedTime, )
#undef KCD_FIND
  Find(library, "cuFuncGetParamInfo", driver.get_parameter_info);

  const Result result = driver.init(0);
  if (result == kNoDevice) return FailedPrecondition("the NVIDIA driver sees no GPU");
  KCD_RETURN_IF_ERROR(driver.Check(result, "start the NVIDIA driver"));
  KCD_RETURN_IF_ERROR(driver.Check(driver.get_version(&driver.version), "read its version"));
  return driver;
}

}  // namespace

absl::Status Driver::Failure(Result result, std::string_view action) const {
  const char* name = nullptr;
  const char* reason = nullptr;
  get_error_name(result, &name);
  get_error_string(result, &reason);
  const std::string message = fmt::format(
      "cannot {}: {} ({}){}", action, reason ? reason : "CUDA failed",
      name ? name : std::to_string(result),
      result == kNotInitialized ? "; a process that was forked after CUDA started cannot use it, "
                                  "so start this one by spawning"
                                : "");
  return result == kOutOfMemory ? absl::ResourceExhaustedError(message)
                                : absl::FailedPreconditionError(message);
}

absl::Status Driver::WaitFor(Handle stream, std::string_view action) const {
  return Check(AllowingForks([&] { return synchronize_stream(stream); }), action);
}

absl::StatusOr<const Driver*> OpenDriver() {
  // Never destroyed, since other threads may launch while the process exits.
  static const auto* const driver = new absl::StatusOr<Driver>(Open());
  if (!driver->ok()) return driver->status();
  return &**driver;
}

}  // namespace kcd::client::cuda
