// The GPUs, and what kcd keeps in each CUDA context. Any thread may use these.
//
// Modules and fault words are shared between kernels and last as long as their context: a kernel
// that is still running, or was captured in a graph, needs them after its owner has gone.

#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/sha256.h"
#include "base/status.h"
#include "client/cpp/runtime/driver.h"

namespace kcd::client {

// The device of the thread's current context, or else device 0.
inline constexpr int kCurrentDevice = -1;

struct Device {
  const cuda::Driver* driver = nullptr;
  int ordinal = 0;
  int handle = 0;
  std::string name;
  // The compute capability times ten.
  int sm = 0;
  int sm_count = 0;
  int max_shared_bytes = 0;
};

// Makes no context. The result lasts as long as the process.
absl::StatusOr<const Device*> FindDevice(int ordinal);

// What kcd keeps in one CUDA context, which must be current when a method is called.
class Context {
 public:
  explicit Context(const Device& device) : device_(device) {}

  const Device& device() const { return device_; }

  absl::StatusOr<cuda::Handle> LoadModule(const std::string& image);

  // The device's address for a word in which a kernel stores n + 1 to report messages[n].
  absl::StatusOr<uint64_t> FaultWord(const std::vector<std::string>& messages);

  // OUT_OF_RANGE, once, for what kernels have reported so far. It does not wait for them.
  absl::Status TakeFaults();

  // False once the CUDA context has been destroyed, and its memory with it. If it is true,
  // TakeFaults may be called from outside the context.
  bool HasFaultWords() const;

 private:
  static constexpr size_t kFaultWords = size_t{1} << 16;

  const Device& device_;

  std::mutex mutex_;
  std::map<Digest, cuda::Handle> modules_;
  // Each list of messages has the word at the index that it maps to.
  std::map<std::vector<std::string>, size_t> fault_indices_;
  uint64_t fault_words_address_ = 0;
  // These two are read without the mutex. The count is stored last.
  uint32_t* fault_words_ = nullptr;
  std::atomic<size_t> fault_word_count_ = 0;
};

// While it lives, the thread's current context is on the given device: the caller's own if that is
// already so, and otherwise the device's primary context, which PyTorch and the CUDA runtime use.
class ScopedContext {
 public:
  explicit ScopedContext(const Device& device);
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
  ~ScopedContext();

  const absl::Status& status() const { return status_; }
  // Call this only if the status is OK.
  Context& context() const { return *context_; }

 private:
  absl::Status Enter();

  const Device& device_;
  Context* context_ = nullptr;
  bool pushed_ = false;
  absl::Status status_;
};

// While it lives, the thread may load and allocate without spoiling a graph capture.
class OutsideCapture {
 public:
  explicit OutsideCapture(const cuda::Driver& driver) : driver_(driver) {
    driver_.exchange_capture_mode(&mode_);
  }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { driver_.exchange_capture_mode(&mode_); }

 private:
  const cuda::Driver& driver_;
  int mode_ = cuda::kCaptureRelaxed;
};

// Waits for each device that kcd has used, in the context that a launch would have, and takes its
// faults. It does not open the driver.
absl::Status WaitAndTakeFaults();

}  // namespace kcd::client
