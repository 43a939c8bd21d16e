#pragma once

#include <atomic>
#include <cstdint>

#include "base/status.h"

namespace kcd {

// Limits the memory of calls that wait for a compile. The scheduler limits their number, which is
// enough for those of the usual size, so only larger ones count here. Any thread may call it.
class QueuedBytes {
 public:
  explicit QueuedBytes(size_t max_queue) : limit_(max_queue * kUsualBytes) {}

  // Gives what to release when the call has ended, or RESOURCE_EXHAUSTED.
  absl::StatusOr<uint64_t> Reserve(uint64_t bytes) {
    if (bytes <= kUsualBytes) return 0;
    if (reserved_.fetch_add(bytes) < limit_) return bytes;
    Release(bytes);
    return absl::ResourceExhaustedError(fmt::format(
        "the large kernels in the queue are at their limit of {} MiB; try again later, or raise "
        "--max-queue",
        limit_ >> 20));
  }

  void Release(uint64_t bytes) { reserved_ -= bytes; }

 private:
  static constexpr uint64_t kUsualBytes = 256 << 10;

  const uint64_t limit_;
  std::atomic<uint64_t> reserved_ = 0;
};

}  // namespace kcd
