// What this machine offers.

#pragma once

#include <filesystem>
#include <vector>

#include "proto/support/target.h"

namespace kcd {

// The CPUs that this process may really use: the least of its affinity and the quotas of its
// cgroup and of those above it, rounded up. /proc and /sys are looked for under `root`.
size_t UsableCpus(const std::filesystem::path& root = "/");

// The distinct targets of the GPUs that NVML reports. None without a driver.
std::vector<Target> InstalledGpuTargets();

}  // namespace kcd
