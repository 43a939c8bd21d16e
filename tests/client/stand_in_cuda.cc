#include "tests/client/stand_in_cuda.h"

#include <elf.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <sstream>
#include <utility>

#include "client/cpp/runtime/driver.h"

namespace kcd::test::stand_in {
namespace {

std::atomic<int> stall_socket = -1;
std::atomic<int> stall_milliseconds = 0;

void StallIfAsked() {
  pollfd peer{.fd = stall_socket.exchange(-1), .events = POLLIN};
  if (peer.fd >= 0 && write(peer.fd, "!", 1) == 1) poll(&peer, 1, stall_milliseconds);
}

using client::cuda::Address;
using client::cuda::Handle;
using client::cuda::LaunchConfig;
using client::cuda::Result;
using client::cuda::TensorMap;
namespace cuda = client::cuda;

enum Error : Result {
  kInvalidValue = 1,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotFound = 500,
  kCaptureUnsupported = 900,
  kInvalidClusterSize = 912,
};

constexpr int kStaticSharedBytes = 1024;

struct Context {
  int device;
  unsigned long long id;
};

struct Module {
  Context* context;
  std::string image;
};

struct Function {
  Context* context;
  std::string name;
  std::vector<size_t> parameter_bytes;
  int max_dynamic_shared_bytes = 48 * 1024 - kStaticSharedBytes;
};

std::mutex mutex;
std::deque<Context> contexts = {{0, 1}, {1, 2}};
std::deque<Module> modules;
std::deque<Function> functions;
std::vector<std::string> log;
std::atomic<bool> capturing = false;
// The clock that events read, which only launches move.
std::atomic<double> milliseconds = 0;
std::atomic<double (*)(const char*)> cost_of_launch = nullptr;
// The shared memory is that of both GPUs, and the rest is the first's.
std::atomic<int> capability = 90;
std::atomic<int> max_shared_bytes = 227 * 1024;
std::atomic<int> largest_cluster = 16;
std::atomic<int> cluster_queries = 0;
thread_local std::vector<Context*> context_stack;
thread_local int capture_mode = 0;
thread_local std::vector<std::string> last_parameters;

Context* Current() { return context_stack.empty() ? nullptr : context_stack.back(); }

// For a call that must not be made during a capture.
Result CheckUnsafeCall() {
  if (!Current()) return kInvalidContext;
  return capturing && capture_mode != cuda::kCaptureRelaxed ? kCaptureUnsupported : Result{0};
}

Result Record(std::string line) {
  const std::scoped_lock lock(mutex);
  log.push_back(std::move(line));
  return 0;
}

template <class T>
T Read(const void* at) {
  T value;
  std::memcpy(static_cast<void*>(&value), at, sizeof value);
  return value;
}

size_t ImageBytes(const char* image) {
  if (std::strncmp(image, ELFMAG, SELFMAG) != 0) return std::strlen(image);
  const auto header = Read<Elf64_Ehdr>(image);
  return header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr);
}

// A cubin describes each kernel in a section of (format, attribute, 16 bits) records.
std::optional<std::vector<size_t>> CubinParameters(const char* image, const std::string& kernel) {
  constexpr char kSizedFormat = 4;
  constexpr char kParameterAttribute = 0x17;
  const auto header = Read<Elf64_Ehdr>(image);
  const auto section = [&](size_t i) {
    return Read<Elf64_Shdr>(image + header.e_shoff + i * sizeof(Elf64_Shdr));
  };
  const char* names = image + section(header.e_shstrndx).sh_offset;
  for (size_t i = 0; i < header.e_shnum; ++i) {
    if (".nv.info." + kernel != names + section(i).sh_name) continue;
    std::vector<size_t> sizes;
    const char* start = image + section(i).sh_offset;
    for (const char* at = start; at < start + section(i).sh_size;) {
      if (at[0] == kSizedFormat && at[1] == kParameterAttribute) {
        const size_t ordinal = Read<uint16_t>(at + 8);
        sizes.resize(std::max(sizes.size(), ordinal + 1));
        sizes[ordinal] = Read<uint32_t>(at + 12) >> 18;
      }
      at += 4 + (at[0] == kSizedFormat ? Read<uint16_t>(at + 2) : 0);
    }
    return sizes;
  }
  return std::nullopt;
}

void Affine(const void* parameter) {
  struct Parameter {
    const float* x;
    float* out;
    uint32_t* fault;
    int64_t count, x_stride, out_stride;
    float a;
    int32_t b;
  };
  const auto p = Read<Parameter>(parameter);
  for (int64_t i = 0; i < p.count; ++i) {
    p.out[i * p.out_stride] = p.a * p.x[i * p.x_stride] + static_cast<float>(p.b);
  }
  if (p.b < 0) *p.fault = 1;
}

Result Allocate(Address* address, size_t bytes) {
  *address = std::bit_cast<Address>(std::aligned_alloc(256, (bytes + 255) / 256 * 256));
  // So that a small result, which no kernel writes, reads the same at every run.
  if (*address != 0 && bytes > 0) std::memset(std::bit_cast<void*>(*address), 0, 256);
  return bytes == 0 ? kInvalidValue : *address == 0 ? cuda::kOutOfMemory : 0;
}

}  // namespace

std::vector<std::string> TakeLog() {
  const std::scoped_lock lock(mutex);
  return std::exchange(log, {});
}

std::vector<std::string> LastParameters() { return last_parameters; }

void* CreateContext(int device) {
  const std::scoped_lock lock(mutex);
  return &contexts.emplace_back(Context{device, contexts.size() + 1});
}

void SetCapturing(bool value) { capturing = value; }

#pragma GCC visibility push(default)
extern "C" {

// TakeLog for Python, as lines.
const char* StandInTakeLog() {
  thread_local std::string text;
  text = fmt::format("{}", fmt::join(TakeLog(), "\n"));
  return text.c_str();
}

void StandInSetCapturing(int value) { SetCapturing(value != 0); }

// `cost` gives the milliseconds that a launch takes, from its line in the log. By default, 1.
void StandInSetCost(double (*cost)(const char*)) { cost_of_launch = cost; }

// Makes the first GPU another kind. kcd reads this once, so call it before anything else.
void StandInSetGpu(int sm, int shared_bytes) {
  capability = sm;
  max_shared_bytes = shared_bytes;
}

// As on a MIG slice.
void StandInSetLargestCluster(int blocks) { largest_cluster = blocks; }
int StandInClusterQueries() { return cluster_queries; }

// The next cuInit or cuCtxSynchronize sends a byte on the socket, and waits this long for a reply.
void StandInStall(int socket, int milliseconds) {
  stall_milliseconds = milliseconds;
  stall_socket = socket;
}

Result cuInit(unsigned flags) {
  StallIfAsked();
  return flags == 0 ? Result{0} : kInvalidValue;
}

Result cuDriverGetVersion(int* version) { return *version = 13090, 0; }
Result cuGetErrorName(Result, const char** name) { return *name = "CUDA_ERROR_STAND_IN", 0; }
Result cuGetErrorString(Result, const char** text) { return *text = "the stand-in refuses", 0; }
Result cuDeviceGetCount(int* count) { return *count = 2, 0; }
Result cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }

Result cuDeviceGetName(char* name, int length, int device) {
  *fmt::format_to_n(name, length - 1, "Stand-in {}", device == 0 ? "H100" : "A100").out = '\0';
  return 0;
}

Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case cuda::kDeviceMajor:
      return *value = device == 0 ? capability / 10 : 8, 0;
    case cuda::kDeviceMinor:
      return *value = device == 0 ? capability % 10 : 0, 0;
    case cuda::kDeviceSmCount:
      return *value = device == 0 ? 132 : 108, 0;
    case cuda::kDeviceMaxSharedBytes:
      return *value = max_shared_bytes, 0;
    default:
      return kInvalidValue;
  }
}

Result cuDevicePrimaryCtxRetain(Handle* context, int device) {
  const std::scoped_lock lock(mutex);
  return *context = &contexts[device], 0;
}

Result cuCtxGetCurrent(Handle* context) { return *context = Current(), 0; }

Result cuCtxGetDevice(int* device) {
  if (!Current()) return kInvalidContext;
  return *device = Current()->device, 0;
}

Result cuCtxGetId(Handle context, unsigned long long* id) {
  return *id = static_cast<Context*>(context)->id, 0;
}

Result cuCtxPushCurrent_v2(Handle context) {
  context_stack.push_back(static_cast<Context*>(context));
  return 0;
}

Result cuCtxPopCurrent_v2(Handle* context) {
  if (!Current()) return kInvalidContext;
  *context = Current();
  context_stack.pop_back();
  return 0;
}

Result cuCtxSynchronize() {
  StallIfAsked();
  if (!Current()) return kInvalidContext;
  return capturing ? kCaptureUnsupported : Record(fmt::format("wait context={}", Current()->id));
}

Result cuStreamSynchronize(Handle) {
  return !Current() ? kInvalidContext : capturing ? kCaptureUnsupported : Result{0};
}

Result cuStreamIsCapturing(Handle, int* status) { return *status = capturing ? 1 : 0, 0; }

Result cuEventCreate(Handle* event, unsigned) {
  if (!Current()) return kInvalidContext;
  return *event = new double(-1), 0;
}

Result cuEventDestroy_v2(Handle event) { return delete static_cast<double*>(event), 0; }

Result cuEventRecord(Handle event, Handle stream) {
  if (capturing) return kCaptureUnsupported;
  *static_cast<double*>(event) = milliseconds;
  return Record(fmt::format("event stream={}", std::bit_cast<size_t>(stream)));
}

Result cuEventElapsedTime(float* elapsed, Handle from, Handle to) {
  const double start = *static_cast<double*>(from);
  const double end = *static_cast<double*>(to);
  if (start < 0 || end < 0) return kInvalidHandle;
  return *elapsed = static_cast<float>(end - start), 0;
}

Result cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }

Result cuModuleLoadData(Handle* module, const void* data) {
  if (const Result refusal = CheckUnsafeCall()) return refusal;
  const auto* image = static_cast<const char*>(data);
  std::string copy(image, ImageBytes(image));
  if (!copy.starts_with(ELFMAG) && !copy.starts_with("stand-in")) return kInvalidImage;
  Record(fmt::format("load context={}", Current()->id));
  const std::scoped_lock lock(mutex);
  return *module = &modules.emplace_back(Module{Current(), std::move(copy)}), 0;
}

Result cuModuleGetFunction(Handle* function, Handle handle, const char* name) {
  const auto& module = *static_cast<Module*>(handle);
  if (module.context != Current()) return kInvalidHandle;
  Function found{module.context, name};
  if (module.image.starts_with(ELFMAG)) {
    const auto sizes = CubinParameters(module.image.data(), name);
    if (!sizes) return kNotFound;
    found.parameter_bytes = *sizes;
  } else {
    std::istringstream sizes(module.image.substr(std::strlen("stand-in")));
    for (size_t bytes = 0; sizes >> bytes;) found.parameter_bytes.push_back(bytes);
  }
  const std::scoped_lock lock(mutex);
  return *function = &functions.emplace_back(std::move(found)), 0;
}

Result cuFuncGetAttribute(int* value, int attribute, Handle) {
  if (attribute != cuda::kFunctionStaticSharedBytes) return kInvalidValue;
  return *value = kStaticSharedBytes, 0;
}

Result cuFuncSetAttribute(Handle handle, int attribute, int value) {
  auto& function = *static_cast<Function*>(handle);
  if (attribute == cuda::kFunctionAllowLargeClusters && function.context->device == 0) return 0;
  if (attribute != cuda::kFunctionMaxDynamicSharedBytes ||
      value + kStaticSharedBytes > max_shared_bytes) {
    return kInvalidValue;
  }
  return function.max_dynamic_shared_bytes = value, 0;
}

Result cuFuncGetParamInfo(Handle handle, size_t index, size_t* offset, size_t* bytes) {
  const auto& sizes = static_cast<Function*>(handle)->parameter_bytes;
  if (index >= sizes.size()) return kInvalidValue;
  return *offset = 0, *bytes = sizes[index], 0;
}

Result cuOccupancyMaxPotentialClusterSize(int* blocks, Handle handle, const LaunchConfig*) {
  if (static_cast<Function*>(handle)->context != Current()) return kInvalidContext;
  ++cluster_queries;
  return *blocks = largest_cluster, 0;
}

Result cuLaunchKernelEx(const LaunchConfig* config, Handle handle, void** parameters, void**) {
  const auto& function = *static_cast<Function*>(handle);
  if (function.context != Current()) return kInvalidHandle;
  if (std::cmp_greater(config->shared_bytes, function.max_dynamic_shared_bytes))
    return kInvalidValue;
  std::string line = fmt::format(
      "launch {} context={} stream={} grid={} block={} shared={}", function.name, Current()->id,
      std::bit_cast<size_t>(config->stream), fmt::join(config->grid, ","),
      fmt::join(config->block, ","), config->shared_bytes);
  for (const auto& [id, value] : std::span(config->attributes, config->attribute_count)) {
    if (Current()->device != 0) return kInvalidValue;
    if (id == cuda::kLaunchCluster) {
      if (std::cmp_greater(value[0] * value[1] * value[2], largest_cluster.load()))
        return kInvalidClusterSize;
      line += fmt::format(" cluster={},{},{}", value[0], value[1], value[2]);
    } else if (id == cuda::kLaunchStartEarly && value[0] == 1) {
      line += " early";
    } else {
      return kInvalidValue;
    }
  }
  last_parameters.clear();
  for (size_t i = 0; i < function.parameter_bytes.size(); ++i) {
    last_parameters.emplace_back(static_cast<char*>(parameters[i]), function.parameter_bytes[i]);
  }
  const auto cost = cost_of_launch.load();
  milliseconds += cost ? cost(line.c_str()) : 1;
  if (function.name == "affine") Affine(parameters[0]);
  if (function.name == "copy") {
    std::memcpy(Read<void*>(parameters[1]), Read<void*>(parameters[0]),
                Read<size_t>(parameters[2]));
  }
  return Record(std::move(line));
}

Result cuMemsetD32Async(Address address, unsigned pattern, size_t words, Handle stream) {
  if (!Current()) return kInvalidContext;
  if (address % 4 != 0) return kInvalidValue;
  std::fill_n(std::bit_cast<unsigned*>(address), words, pattern);
  return Record(fmt::format("fill stream={} words={}", std::bit_cast<size_t>(stream), words));
}

Result cuMemAlloc_v2(Address* address, size_t bytes) {
  if (const Result refusal = CheckUnsafeCall()) return refusal;
  return Allocate(address, bytes);
}

Result cuMemFree_v2(Address address) { return std::free(std::bit_cast<void*>(address)), 0; }

Result cuMemAllocAsync(Address* address, size_t bytes, Handle stream) {
  Record(fmt::format("allocate stream={} bytes={}", std::bit_cast<size_t>(stream), bytes));
  return Allocate(address, bytes);
}

Result cuMemFreeAsync(Address address, Handle stream) {
  Record(fmt::format("free stream={}", std::bit_cast<size_t>(stream)));
  return cuMemFree_v2(address);
}

Result cuMemHostAlloc(void** host, size_t bytes, unsigned flags) {
  if (const Result refusal = CheckUnsafeCall()) return refusal;
  if ((flags & cuda::kHostMemoryMapped) == 0) return kInvalidValue;
  // A driver does not clear it either.
  return *host = std::memset(std::malloc(bytes), 0xab, bytes), 0;
}

Result cuMemHostGetDevicePointer_v2(Address* address, void* host, unsigned) {
  return *address = std::bit_cast<Address>(host), 0;
}

Result cuMemcpyHtoD_v2(Address to, const void* from, size_t bytes) {
  return std::memcpy(std::bit_cast<void*>(to), from, bytes), 0;
}

Result cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Handle) {
  return std::memcpy(std::bit_cast<void*>(to), std::bit_cast<void*>(from), bytes), 0;
}

Result cuMemcpyDtoH_v2(void* to, Address from, size_t bytes) {
  return std::memcpy(to, std::bit_cast<void*>(from), bytes), 0;
}

// The map is its arguments as text.
Result cuTensorMapEncodeTiled(TensorMap* map, int type, uint32_t rank, void* address,
                              const uint64_t* sizes, const uint64_t* strides, const uint32_t* box,
                              const uint32_t* steps, int interleave, int swizzle, int promotion,
                              int fill) {
  if (!Current()) return kInvalidContext;
  bool valid = std::bit_cast<size_t>(map) % 64 == 0 && std::bit_cast<size_t>(address) % 16 == 0 &&
               rank >= 1 && rank <= 5 && interleave == 0 && fill == 0;
  for (uint32_t d = 0; valid && d < rank; ++d) {
    valid = sizes[d] >= 1 && sizes[d] <= uint64_t{1} << 32 && box[d] >= 1 && box[d] <= 256 &&
            steps[d] == 1 && (d == 0 || (strides[d - 1] % 16 == 0 && strides[d - 1] >> 40 == 0));
  }
  if (!valid) return kInvalidValue;
  *map = {};
  fmt::format_to_n(reinterpret_cast<char*>(map), sizeof *map,
                   "{} type={} sizes={} strides={} box={} swizzle={} l2={}",
                   std::bit_cast<size_t>(address), type, fmt::join(sizes, sizes + rank, ","),
                   fmt::join(strides, strides + rank - 1, ","), fmt::join(box, box + rank, ","),
                   swizzle, promotion);
  return 0;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace kcd::test::stand_in
