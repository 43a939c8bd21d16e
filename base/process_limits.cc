#include "base/process_limits.h"

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <shared_mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "base/file.h"

namespace kcd {

std::string ProcessLimit::Describe() const {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return "";
  return fmt::format("`ulimit -{} {}` limits the {}", option, limit.rlim_cur / unit, what);
}

rlim_t ProcessLimit::HardLimitOf(int pid) const {
  rlimit limit{};
  return prlimit(pid, resource, nullptr, &limit) == 0 ? std::min(limit.rlim_max, enough) : enough;
}

bool ProcessLimit::IsLow() const {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 && limit.rlim_cur < enough;
}

std::string LimitsBehind(int error) {
  std::string text;
  const auto add = [&](const ProcessLimit& limit) {
    if (const std::string described = limit.Describe(); !described.empty())
      text += "; " + described;
  };
  if (error == EFBIG) add(kFileSizeLimit);
  if (error == EMFILE) add(kOpenFileLimit);
  // A thread whose stack does not fit fails with EAGAIN too.
  if (error == EAGAIN || error == ENOMEM)
    std::ranges::for_each(std::array{kAddressSpaceLimit, kDataLimit}, add);
  if (error == EAGAIN) {
    add(kTaskLimit);
    text += "; see also the cgroup's pids.max";
  }
  return text;
}

absl::Status CheckRoomForThreads(int count) {
  std::shared_mutex gate;
  std::vector<std::jthread> threads;
  threads.reserve(count);
  const std::scoped_lock closed(gate);
  try {
    while (std::cmp_less(threads.size(), count)) {
      threads.emplace_back([&gate] { const std::shared_lock open(gate); });
    }
  } catch (const std::system_error& error) {
    const std::string what =
        fmt::format("kcd needs {} more threads, and can start only {}", count, threads.size());
    return absl::ResourceExhaustedError(ErrnoStatus(error.code().value(), what).message());
  }
  return absl::OkStatus();
}

int GrpcThreads() {
  // Its timers and executors take a few, and its pool of callbacks has one for each core.
  return 6 + std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 2, 32);
}

}  // namespace kcd
