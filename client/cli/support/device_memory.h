// Memory on a GPU or on the host, for the commands that run a kernel.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "client/cpp/runtime/context.h"

namespace kcd::cli {

// It is freed when this goes. A GPU's context must be current throughout.
class DeviceMemory {
 public:
  explicit DeviceMemory(const client::Device& device) : driver_(device.driver) {}
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  // The address is `offset` past a multiple of 256.
  absl::StatusOr<uint64_t> Allocate(uint64_t bytes, uint64_t offset = 0);
  absl::Status Write(uint64_t address, std::string_view bytes) const;
  absl::StatusOr<std::string> Read(uint64_t address, uint64_t size) const;

 private:
  // Null for the host.
  const client::cuda::Driver* driver_;
  std::vector<client::cuda::Address> blocks_;
};

}  // namespace kcd::cli
