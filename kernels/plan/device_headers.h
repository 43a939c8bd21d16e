// The .cuh files under kernels/, which the build embeds.

#pragma once

#include <span>
#include <string_view>

#include "kcd/v1/artifact.pb.h"

namespace kcd {

struct DeviceHeader {
  // The path by which it is included, such as "kernels/device/tma.cuh".
  std::string_view name;
  std::string_view text;
};

std::span<const DeviceHeader> DeviceHeaders();

// Adds the device headers that the source includes, directly or not. It adds no others, so that a
// change to one header leaves the keys of unrelated modules alone.
void AddDeviceHeaders(v1::ModuleInputs& inputs);

}  // namespace kcd
