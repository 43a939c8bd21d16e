#include "client/cpp/tuning/benchmark_stream.h"

#include <bit>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "client/cpp/common/fork_gate.h"

namespace kcd::client {
namespace {

constexpr uint64_t kAlignment = 256;

}  // namespace

BenchmarkStream::BenchmarkStream(const Device& device, cuda::Handle stream)
    : device_(device), driver_(device.driver), stream_(stream) {
  if (!driver_) return;
  scope_.emplace(device);
  outside_.emplace(*driver_);
}

BenchmarkStream::~BenchmarkStream() {
  // Freeing device memory waits for the GPU too.
  const OutsideForkGate waiting;
  if (driver_ && !blocks_.empty()) driver_->synchronize_stream(stream_);
  for (cuda::Handle event : events_) driver_->destroy_event(event);
  for (const uint64_t block : blocks_) {
    driver_ ? void(driver_->free(block)) : std::free(std::bit_cast<void*>(block));
  }
}

absl::StatusOr<bool> BenchmarkStream::IsCapturing() const {
  if (!driver_) return false;
  KCD_RETURN_IF_ERROR(scope_->status());
  int capture = 0;
  // The query fails for the legacy stream while one that it waits for is captured.
  return driver_->is_capturing(stream_, &capture) != 0 || capture != 0;
}

absl::StatusOr<uint64_t> BenchmarkStream::Allocate(uint64_t bytes, uint64_t like) {
  const uint64_t offset = like % kAlignment;
  const uint64_t rounded = (offset + bytes) / kAlignment * kAlignment + kAlignment;
  cuda::Address block = 0;
  if (driver_) {
    KCD_RETURN_IF_ERROR(driver_->Check(driver_->allocate(&block, rounded),
                                       fmt::format("allocate {} bytes of scratch", rounded)));
  } else {
    block = std::bit_cast<cuda::Address>(std::aligned_alloc(kAlignment, rounded));
  }
  if (block == 0) return absl::ResourceExhaustedError("there is no memory for scratch outputs");
  return blocks_.emplace_back(block) + offset;
}

absl::Status BenchmarkStream::Poison(uint64_t address, uint64_t bytes) const {
  if (!driver_) return std::memset(std::bit_cast<void*>(address), -1, bytes), absl::OkStatus();
  // An allocation has room for whole words at both ends.
  const uint64_t before = address % 4;
  return driver_->Check(driver_->fill(address - before, ~0U, (before + bytes + 3) / 4, stream_),
                        "fill a scratch output");
}

absl::Status BenchmarkStream::Copy(uint64_t to, uint64_t from, uint64_t bytes) const {
  if (bytes == 0) return absl::OkStatus();
  if (driver_) return driver_->Check(driver_->copy_on_device(to, from, bytes, stream_), "copy");
  std::memcpy(std::bit_cast<void*>(to), std::bit_cast<const void*>(from), bytes);
  return absl::OkStatus();
}

absl::Status BenchmarkStream::Read(void* to, uint64_t from, uint64_t bytes) const {
  KCD_RETURN_IF_ERROR(Wait());
  if (driver_) return driver_->Check(driver_->copy_to_host(to, from, bytes), "read a result");
  return Copy(std::bit_cast<uint64_t>(to), from, bytes);
}

absl::Status BenchmarkStream::Wait() const {
  if (!driver_) return absl::OkStatus();
  KCD_RETURN_IF_ERROR(driver_->WaitFor(stream_, "wait for a kernel"));
  return scope_->context().TakeFaults();
}

absl::StatusOr<std::vector<double>> BenchmarkStream::Time(
    size_t turns, const std::function<absl::Status(size_t)>& enqueue) {
  while (driver_ && events_.size() <= turns) {
    cuda::Handle event = nullptr;
    KCD_RETURN_IF_ERROR(driver_->Check(driver_->create_event(&event, 0), "make an event"));
    events_.push_back(event);
  }
  std::vector<std::chrono::steady_clock::time_point> moments;
  for (size_t turn = 0; turn <= turns; ++turn) {
    moments.push_back(std::chrono::steady_clock::now());
    if (driver_) {
      KCD_RETURN_IF_ERROR(
          driver_->Check(driver_->record_event(events_[turn], stream_), "record an event"));
    }
    if (turn < turns) KCD_RETURN_IF_ERROR(enqueue(turn));
  }
  KCD_RETURN_IF_ERROR(Wait());

  std::vector<double> seconds;
  for (size_t turn = 0; turn < turns; ++turn) {
    std::chrono::duration<float, std::milli> taken = moments[turn + 1] - moments[turn];
    if (float milliseconds = 0; driver_) {
      KCD_RETURN_IF_ERROR(
          driver_->Check(driver_->get_milliseconds(&milliseconds, events_[turn], events_[turn + 1]),
                         "read an event"));
      taken = decltype(taken)(milliseconds);
    }
    seconds.push_back(std::chrono::duration<double>(taken).count());
  }
  return seconds;
}

}  // namespace kcd::client
