#include "daemon/runtime/machine.h"

#include <dlfcn.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <limits>
#include <sstream>
#include <string>

#include "absl/strings/str_split.h"
#include "base/file.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

std::string Contents(const fs::path& path) { return ReadFile(path, 65536).value_or(""); }

size_t AffinityCpus() {
  std::array<cpu_set_t, 16> sets{};  // One holds only 1024 CPUs.
  if (sched_getaffinity(0, sizeof sets, sets.data()) != 0) return 1;
  return CPU_COUNT_S(sizeof sets, sets.data());
}

// Without a quota, version 2 says "max" and version 1 says -1.
size_t QuotaCpus(const fs::path& group) {
  std::istringstream text(Contents(group / "cpu.max") + Contents(group / "cpu.cfs_quota_us") + " " +
                          Contents(group / "cpu.cfs_period_us"));
  int64_t quota = 0, period = 0;
  text >> quota >> period;
  return quota > 0 && period > 0 ? (quota + period - 1) / period : kUnlimited;
}

}  // namespace

size_t UsableCpus(const fs::path& root) {
  size_t cpus = AffinityCpus();
  std::istringstream lines(Contents(root / "proc/self/cgroup"));
  for (std::string line; std::getline(lines, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::string& controllers = fields[1];
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == line.npos) continue;

    // In a container the mount's root may be the group itself, whatever its path is said to be.
    fs::path group = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    cpus = std::min(cpus, QuotaCpus(group));
    for (const fs::path& step : fs::path(fields[2]).relative_path()) {
      group /= step;
      cpus = std::min(cpus, QuotaCpus(group));
    }
  }
  return cpus;
}

std::vector<Target> InstalledGpuTargets() {
  void* nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  if (!nvml) return {};
  const auto call = [&]<class... Args>(const char* name, Args... args) {
    const auto function = reinterpret_cast<int (*)(Args...)>(dlsym(nvml, name));
    return function && function(args...) == 0;
  };
  if (!call("nvmlInit_v2")) return {};

  std::vector<Target> targets;
  unsigned count = 0;
  call("nvmlDeviceGetCount_v2", &count);
  for (unsigned i = 0; i < count; ++i) {
    void* device = nullptr;
    int major = 0, minor = 0;
    if (!call("nvmlDeviceGetHandleByIndex_v2", i, &device) ||
        !call("nvmlDeviceGetCudaComputeCapability", device, &major, &minor)) {
      continue;
    }
    const Target target = TargetForDevice(10 * major + minor);
    if (std::ranges::count(targets, target) == 0) targets.push_back(target);
  }
  call("nvmlShutdown");
  return targets;
}

}  // namespace kcd
