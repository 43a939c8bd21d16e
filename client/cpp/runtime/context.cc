#include "client/cpp/runtime/context.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "client/cpp/common/fork_gate.h"

namespace kcd::client {
namespace {

struct Registry {
  std::mutex mutex;
  // By the driver's id, which unlike a handle is never used again.
  std::map<unsigned long long, std::unique_ptr<Context>> contexts;
  // By ordinal. They are retained for good, so that the modules in them stay loaded.
  std::map<int, cuda::Handle> primaries;
};

Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

absl::StatusOr<std::vector<Device>> ListDevices() {
  KCD_ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::OpenDriver());
  int count = 0;
  KCD_RETURN_IF_ERROR(driver->Check(driver->get_device_count(&count), "count the GPUs"));
  if (count == 0) return FailedPrecondition("the NVIDIA driver sees no GPU");
  std::vector<Device> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    Device device{.driver = driver, .ordinal = ordinal};
    std::array<char, 256> name{};
    int major = 0;
    int minor = 0;
    cuda::Result result = driver->get_device(&device.handle, ordinal);
    if (result == 0) result = driver->get_device_name(name.data(), name.size() - 1, device.handle);
    for (const auto& [attribute, value] :
         {std::pair(cuda::kDeviceMajor, &major), std::pair(cuda::kDeviceMinor, &minor),
          std::pair(cuda::kDeviceSmCount, &device.sm_count),
          std::pair(cuda::kDeviceMaxSharedBytes, &device.max_shared_bytes)}) {
      if (result == 0) result = driver->get_device_attribute(value, attribute, device.handle);
    }
    KCD_RETURN_IF_ERROR(driver->Check(result, "query a GPU"));
    device.name = name.data();
    device.sm = 10 * major + minor;
    devices.push_back(std::move(device));
  }
  return devices;
}

// The thread's current context, or null, and its device's handle.
absl::StatusOr<std::pair<cuda::Handle, int>> CurrentContext(const cuda::Driver& driver) {
  cuda::Handle context = nullptr;
  int device = 0;
  cuda::Result result = driver.get_current_context(&context);
  if (result == 0 && context) result = driver.get_context_device(&device);
  KCD_RETURN_IF_ERROR(driver.Check(result, "read the current CUDA context"));
  return std::pair(context, device);
}

absl::StatusOr<cuda::Handle> PrimaryContext(const Device& device) {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  if (const auto found = registry.primaries.find(device.ordinal);
      found != registry.primaries.end()) {
    return found->second;
  }
  const cuda::Driver& driver = *device.driver;
  const OutsideCapture outside(driver);
  cuda::Handle primary = nullptr;
  KCD_RETURN_IF_ERROR(
      driver.Check(driver.retain_primary_context(&primary, device.handle), "make a CUDA context"));
  return registry.primaries[device.ordinal] = primary;
}

// The last of a context's fault words, by which they are known to be there still.
constexpr uint32_t kSeal = 0x6B6364A5;

// Linux reads the word first, so memory that is no longer mapped is an error and not a crash.
bool HoldsSeal(const uint32_t* word) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return false;
  const bool readable = write(ends[1], word, sizeof *word) == sizeof *word;
  for (const int end : ends) close(end);
  return readable && *word == kSeal;
}

// The handler calls no driver, which may be half shut down by then. Nor does it wait for kernels,
// since nobody has seen the result of one that is still running.
void ReportFaultsAtExit() {
  // A forked child's faults would be its parent's.
  static const pid_t owner = getpid();
  [[maybe_unused]] static const int registered = std::atexit([] {
    if (getpid() != owner) return;
    const InsideForkGate inside;
    Registry& registry = TheRegistry();
    const std::scoped_lock lock(registry.mutex);
    for (const auto& [id, context] : registry.contexts) {
      if (!context->HasFaultWords()) continue;
      if (const absl::Status faults = context->TakeFaults(); !faults.ok()) {
        std::fputs(fmt::format("kcd: error: {}\n", Message(faults)).c_str(), stderr);
      }
    }
  });
}

}  // namespace

absl::StatusOr<const Device*> FindDevice(int ordinal) {
  static const auto* const listed = new absl::StatusOr<std::vector<Device>>(ListDevices());
  KCD_RETURN_IF_ERROR(listed->status());
  const std::vector<Device>& devices = **listed;
  if (ordinal == kCurrentDevice) {
    KCD_ASSIGN_OR_RETURN(const auto current, CurrentContext(*devices[0].driver));
    const auto found = std::ranges::find(devices, current.second, &Device::handle);
    return current.first && found != devices.end() ? &*found : devices.data();
  }
  if (ordinal < 0 || std::cmp_greater_equal(ordinal, devices.size())) {
    return InvalidArgument("there is no cuda:{}; this process sees cuda:0 to cuda:{}", ordinal,
                           devices.size() - 1);
  }
  return &devices[ordinal];
}

absl::StatusOr<cuda::Handle> Context::LoadModule(const std::string& image) {
  const Digest digest = Sha256Of(image);
  const std::scoped_lock lock(mutex_);
  if (const auto found = modules_.find(digest); found != modules_.end()) return found->second;
  const cuda::Driver& driver = *device_.driver;
  cuda::Handle module = nullptr;
  KCD_RETURN_IF_ERROR(driver.Check(driver.load_module(&module, image.data()), "load the kernel"));
  return modules_[digest] = module;
}

absl::StatusOr<uint64_t> Context::FaultWord(const std::vector<std::string>& messages) {
  const std::scoped_lock lock(mutex_);
  if (!fault_words_) {
    const cuda::Driver& driver = *device_.driver;
    void* host = nullptr;
    cuda::Address address = 0;
    cuda::Result result =
        driver.allocate_host(&host, (kFaultWords + 1) * sizeof(uint32_t), cuda::kHostMemoryMapped);
    if (result == 0) result = driver.get_mapped_address(&address, host, 0);
    KCD_RETURN_IF_ERROR(driver.Check(result, "map host memory for faults"));
    fault_words_ = static_cast<uint32_t*>(host);
    fault_words_address_ = address;
    std::fill_n(fault_words_, kFaultWords, 0);
    fault_words_[kFaultWords] = kSeal;
    ReportFaultsAtExit();
  }
  if (fault_indices_.size() == kFaultWords && !fault_indices_.contains(messages)) {
    return absl::ResourceExhaustedError(
        fmt::format("one process can load {} different kernels that report faults", kFaultWords));
  }
  const size_t index = fault_indices_.try_emplace(messages, fault_indices_.size()).first->second;
  fault_word_count_ = fault_indices_.size();
  return fault_words_address_ + index * sizeof(uint32_t);
}

bool Context::HasFaultWords() const {
  return fault_word_count_ != 0 && HoldsSeal(fault_words_ + kFaultWords);
}

absl::Status Context::TakeFaults() {
  const size_t count = fault_word_count_;
  uint32_t any = 0;
  for (size_t i = 0; i < count; ++i) {
    any |= std::atomic_ref(fault_words_[i]).load(std::memory_order_relaxed);
  }
  if (any == 0) return absl::OkStatus();

  const std::scoped_lock lock(mutex_);
  std::set<std::string> faults;
  for (const auto& [messages, index] : fault_indices_) {
    if (const uint32_t word = std::atomic_ref(fault_words_[index]).exchange(0)) {
      faults.insert(word <= messages.size() ? Printable(messages[word - 1]) : "an unknown fault");
    }
  }
  if (faults.empty()) return absl::OkStatus();
  return absl::OutOfRangeError(fmt::format("an earlier launch on cuda:{} gave a wrong result: {}",
                                           device_.ordinal, absl::StrJoin(faults, "; also, ")));
}

ScopedContext::ScopedContext(const Device& device) : device_(device), status_(Enter()) {}

ScopedContext::~ScopedContext() {
  cuda::Handle popped = nullptr;
  if (pushed_) device_.driver->pop_context(&popped);
}

absl::Status ScopedContext::Enter() {
  const cuda::Driver& driver = *device_.driver;
  KCD_ASSIGN_OR_RETURN(const auto current, CurrentContext(driver));
  cuda::Handle handle = current.first;
  if (!handle || current.second != device_.handle) {
    KCD_ASSIGN_OR_RETURN(handle, PrimaryContext(device_));
    KCD_RETURN_IF_ERROR(driver.Check(driver.push_context(handle), "enter the CUDA context"));
    pushed_ = true;
  }
  unsigned long long id = 0;
  KCD_RETURN_IF_ERROR(driver.Check(driver.get_context_id(handle, &id), "use the CUDA context"));

  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  std::unique_ptr<Context>& context = registry.contexts[id];
  if (!context) context = std::make_unique<Context>(device_);
  context_ = context.get();
  return absl::OkStatus();
}

absl::Status WaitAndTakeFaults() {
  std::map<int, const Device*> used;
  {
    Registry& registry = TheRegistry();
    const std::scoped_lock lock(registry.mutex);
    for (const auto& [id, context] : registry.contexts) {
      used[context->device().ordinal] = &context->device();
    }
  }
  for (const auto& [ordinal, device] : used) {
    const ScopedContext scope(*device);
    KCD_RETURN_IF_ERROR(scope.status());
    const cuda::Driver& driver = *device->driver;
    KCD_RETURN_IF_ERROR(driver.Check(AllowingForks(driver.synchronize_context),
                                     fmt::format("wait for cuda:{}", ordinal)));
    KCD_RETURN_IF_ERROR(scope.context().TakeFaults());
  }
  return absl::OkStatus();
}

}  // namespace kcd::client
