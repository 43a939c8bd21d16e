// The CUDA driver, opened at run time. The declarations restate the little of its ABI that kcd
// uses, so that building needs no toolkit; a test holds them against cuda.h.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/status.h"

namespace kcd::client::cuda {

using Result = int;
using Address = unsigned long long;
// A context, module, function or stream.
using Handle = void*;

inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kNotInitialized = 3;
inline constexpr Result kNoDevice = 100;

inline constexpr int kDeviceSmCount = 16;
inline constexpr int kDeviceMajor = 75;
inline constexpr int kDeviceMinor = 76;
inline constexpr int kDeviceMaxSharedBytes = 97;

inline constexpr int kFunctionStaticSharedBytes = 1;
inline constexpr int kFunctionMaxDynamicSharedBytes = 8;
inline constexpr int kFunctionAllowLargeClusters = 14;

inline constexpr int kLaunchCluster = 4;
inline constexpr int kLaunchStartEarly = 6;

inline constexpr int kCaptureRelaxed = 2;
inline constexpr unsigned kHostMemoryMapped = 2;

// The tensor map data types for unsigned elements of 1, 2, 4 and 8 bytes.
inline constexpr std::array kUnsignedTypes = {0, 1, 2, 4};

struct LaunchAttribute {
  int id;
  alignas(8) std::array<unsigned, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct alignas(128) TensorMap {
  std::array<uint64_t, 16> opaque;
};

// X(member, symbol, parameter types...). Every driver since CUDA 12.0 has these.
#define KCD_DRIVER_FUNCTIONS(X)                                                                   \
  X(init, cuInit, unsigned)                                                                       \
  X(get_version, cuDriverGetVersion, int*)                                                        \
  X(get_error_name, cuGetErrorName, Result, const char**)                                         \
  X(get_error_string, cuGetErrorString, Result, const char**)                                     \
  X(get_device_count, cuDeviceGetCount, int*)                                                     \
  X(get_device, cuDeviceGet, int*, int)                                                           \
  X(get_device_name, cuDeviceGetName, char*, int, int)                                            \
  X(get_device_attribute, cuDeviceGetAttribute, int*, int, int)                                   \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, Handle*, int)                               \
  X(get_current_context, cuCtxGetCurrent, Handle*)                                                \
  X(get_context_device, cuCtxGetDevice, int*)                                                     \
  X(get_context_id, cuCtxGetId, Handle, unsigned long long*)                                      \
  X(push_context, cuCtxPushCurrent_v2, Handle)                                                    \
  X(pop_context, cuCtxPopCurrent_v2, Handle*)                                                     \
  X(synchronize_context, cuCtxSynchronize, void)                                                  \
  X(synchronize_stream, cuStreamSynchronize, Handle)                                              \
  X(is_capturing, cuStreamIsCapturing, Handle, int*)                                              \
  X(create_event, cuEventCreate, Handle*, unsigned)                                               \
  X(destroy_event, cuEventDestroy_v2, Handle)                                                     \
  X(record_event, cuEventRecord, Handle, Handle)                                                  \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                               \
  X(load_module, cuModuleLoadData, Handle*, const void*)                                          \
  X(get_function, cuModuleGetFunction, Handle*, Handle, const char*)                              \
  X(get_function_attribute, cuFuncGetAttribute, int*, int, Handle)                                \
  X(set_function_attribute, cuFuncSetAttribute, Handle, int, int)                                 \
  X(get_largest_cluster, cuOccupancyMaxPotentialClusterSize, int*, Handle, const LaunchConfig*)   \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)                        \
  X(fill, cuMemsetD32Async, Address, unsigned, size_t, Handle)                                    \
  X(allocate, cuMemAlloc_v2, Address*, size_t)                                                    \
  X(free, cuMemFree_v2, Address)                                                                  \
  X(allocate_on_stream, cuMemAllocAsync, Address*, size_t, Handle)                                \
  X(free_on_stream, cuMemFreeAsync, Address, Handle)                                              \
  X(allocate_host, cuMemHostAlloc, void**, size_t, unsigned)                                      \
  X(get_mapped_address, cuMemHostGetDevicePointer_v2, Address*, void*, unsigned)                  \
  X(copy_to_device, cuMemcpyHtoD_v2, Address, const void*, size_t)                                \
  X(copy_on_device, cuMemcpyDtoDAsync_v2, Address, Address, size_t, Handle)                       \
  X(copy_to_host, cuMemcpyDtoH_v2, void*, Address, size_t)                                        \
  X(encode_tensor_map, cuTensorMapEncodeTiled, TensorMap*, int, uint32_t, void*, const uint64_t*, \
    const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, int)

struct Driver {
#define KCD_DECLARE(member, symbol, ...) Result (*member)(__VA_ARGS__) = nullptr;
  KCD_DRIVER_FUNCTIONS(KCD_DECLARE)
#undef KCD_DECLARE
  // cuFuncGetParamInfo, which is null before CUDA 12.4.
  Result (*get_parameter_info)(Handle, size_t, size_t*, size_t*) = nullptr;
  // cuEventElapsedTime, which cuda.h has renamed since 12.8. Every driver has the first version.
  Result (*get_milliseconds)(float*, Handle, Handle) = nullptr;

  // 13000 for CUDA 13.0.
  int version = 0;

  // "cannot `action`: the driver's reason".
  absl::Status Check(Result result, std::string_view action) const {
    return result == 0 ? absl::OkStatus() : Failure(result, action);
  }
  absl::Status Failure(Result result, std::string_view action) const;
  // Waits until the stream is idle. The process may fork meanwhile.
  absl::Status WaitFor(Handle stream, std::string_view action) const;
};

// Opens and initialises the driver, once for the process. FAILED_PRECONDITION if there is no GPU.
absl::StatusOr<const Driver*> OpenDriver();

}  // namespace kcd::client::cuda
