// Holds client/cpp/runtime/driver.h against NVIDIA's own header. Compiling it is the test.

#include <cuda.h>

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "client/cpp/runtime/driver.h"

namespace kcd::client::cuda {
namespace {

// Whether a value is passed, and laid out, the same way as either type.
template <class Ours, class Theirs>
constexpr bool Alike() {
  using OurTarget = std::remove_pointer_t<Ours>;
  using TheirTarget = std::remove_pointer_t<Theirs>;
  if constexpr (std::is_pointer_v<Ours> != std::is_pointer_v<Theirs>) {
    return false;
  } else if constexpr (!std::is_pointer_v<Ours>) {
    return sizeof(Ours) == sizeof(Theirs) && alignof(Ours) >= alignof(Theirs);
  } else if constexpr (std::is_void_v<OurTarget>) {
    return !std::is_scalar_v<TheirTarget>;
  } else {
    return Alike<OurTarget, TheirTarget>();
  }
}

template <class... Ours, class... Theirs>
constexpr bool SameSignature(Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return (Alike<Ours, Theirs>() && ...);
}

// cuda.h renames a function whose ABI has changed, so each symbol must be what its name expands to.
#define KCD_TEXT(name) #name
#define KCD_CHECK(member, symbol, ...) \
  static_assert(SameSignature(decltype(Driver::member){}, decltype(&(symbol)){}));
#define KCD_CHECK_NAME(member, symbol, ...) \
  static_assert(std::string_view(#symbol) == KCD_TEXT(symbol));
KCD_DRIVER_FUNCTIONS(KCD_CHECK)
KCD_DRIVER_FUNCTIONS(KCD_CHECK_NAME)
#if CUDA_VERSION >= 12040
KCD_CHECK(get_parameter_info, cuFuncGetParamInfo, )
#endif

static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kNotInitialized == CUDA_ERROR_NOT_INITIALIZED);
static_assert(kNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(kDeviceSmCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kDeviceMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kDeviceMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kDeviceMaxSharedBytes == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(kFunctionStaticSharedBytes == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
static_assert(kFunctionMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kFunctionAllowLargeClusters == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
static_assert(kLaunchCluster == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
static_assert(kLaunchStartEarly == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(kCaptureRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kHostMemoryMapped == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(kUnsignedTypes ==
              std::array<int, 4>{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                 CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64});
static_assert(CU_TENSOR_MAP_SWIZZLE_32B == 1 && CU_TENSOR_MAP_SWIZZLE_128B == 3);
static_assert(CU_TENSOR_MAP_L2_PROMOTION_L2_64B == 1 && CU_TENSOR_MAP_L2_PROMOTION_L2_256B == 3);
static_assert(CU_TENSOR_MAP_INTERLEAVE_NONE == 0);
static_assert(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE == 0);

static_assert(Alike<LaunchAttribute, CUlaunchAttribute>());
static_assert(offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));

}  // namespace
}  // namespace kcd::client::cuda
