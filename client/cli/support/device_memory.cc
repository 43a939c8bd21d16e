#include "client/cli/support/device_memory.h"

#include <bit>
#include <cstdlib>

#include "client/cli/support/output.h"

namespace kcd::cli {

DeviceMemory::~DeviceMemory() {
  for (const client::cuda::Address block : blocks_) {
    if (driver_) {
      driver_->free(block);
    } else {
      std::free(std::bit_cast<void*>(block));
    }
  }
}

absl::StatusOr<uint64_t> DeviceMemory::Allocate(uint64_t bytes, uint64_t offset) {
  client::cuda::Address block = 0;
  if (bytes == 0) return block;
  if (driver_) {
    KCD_RETURN_IF_ERROR(driver_->Check(driver_->allocate(&block, bytes + offset),
                                       fmt::format("allocate {} on the GPU", FormatBytes(bytes))));
  } else if (void* memory = nullptr; posix_memalign(&memory, 256, bytes + offset) == 0) {
    block = std::bit_cast<client::cuda::Address>(memory);
  } else {
    return absl::ResourceExhaustedError(
        fmt::format("cannot allocate {}; use smaller tensors", FormatBytes(bytes)));
  }
  blocks_.push_back(block);
  return block + offset;
}

absl::Status DeviceMemory::Write(uint64_t address, std::string_view bytes) const {
  if (bytes.empty()) return absl::OkStatus();
  if (!driver_) {
    bytes.copy(std::bit_cast<char*>(address), bytes.size());
    return absl::OkStatus();
  }
  return driver_->Check(driver_->copy_to_device(address, bytes.data(), bytes.size()),
                        "copy to the GPU");
}

absl::StatusOr<std::string> DeviceMemory::Read(uint64_t address, uint64_t size) const {
  if (size == 0) return std::string();
  if (!driver_) return std::string(std::bit_cast<const char*>(address), size);
  std::string bytes(size, '\0');
  KCD_RETURN_IF_ERROR(
      driver_->Check(driver_->copy_to_host(bytes.data(), address, size), "copy from the GPU"));
  return bytes;
}

}  // namespace kcd::cli
