// Scratch memory and a stopwatch, on one stream of a GPU or on the host.

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "base/status.h"
#include "client/cpp/runtime/context.h"

namespace kcd::client {

// Only one thread may use it. While it lives the device's context is current, and a graph that
// another thread is capturing is safe from it.
class BenchmarkStream {
 public:
  BenchmarkStream(const Device& device, cuda::Handle stream);
  BenchmarkStream(const BenchmarkStream&) = delete;
  BenchmarkStream& operator=(const BenchmarkStream&) = delete;
  // Waits for the stream, and frees all memory.
  ~BenchmarkStream();

  // Call this first. Nothing else may be called if the stream is being captured in a graph.
  absl::StatusOr<bool> IsCapturing() const;

  const Device& device() const { return device_; }
  cuda::Handle stream() const { return stream_; }

  // The result is as aligned as `like`, up to 256 bytes.
  absl::StatusOr<uint64_t> Allocate(uint64_t bytes, uint64_t like = 0);
  // Sets every bit of an allocation, which makes a NaN of any float.
  absl::Status Poison(uint64_t address, uint64_t bytes) const;
  absl::Status Copy(uint64_t to, uint64_t from, uint64_t bytes) const;
  // Copies to the host, after a Wait.
  absl::Status Read(void* to, uint64_t from, uint64_t bytes) const;
  // Waits for the stream. It fails if a kernel has reported a fault.
  absl::Status Wait() const;

  // The seconds that the work of each turn takes. All is enqueued before anything is waited for,
  // so the device goes from one turn to the next without a pause.
  absl::StatusOr<std::vector<double>> Time(size_t turns,
                                           const std::function<absl::Status(size_t)>& enqueue);

 private:
  const Device& device_;
  // The driver is null, and the two scopes are empty, on the host.
  const cuda::Driver* const driver_;
  const cuda::Handle stream_;
  std::optional<ScopedContext> scope_;
  std::optional<OutsideCapture> outside_;
  std::vector<uint64_t> blocks_;
  std::vector<cuda::Handle> events_;
};

}  // namespace kcd::client
