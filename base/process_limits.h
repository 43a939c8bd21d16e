// The limits that `ulimit` sets, and that a process passes on to all that it starts.

#pragma once

#include <sys/resource.h>

#include <array>
#include <string>
#include <string_view>

#include "base/status.h"

namespace kcd {

struct ProcessLimit {
  decltype(RLIMIT_CPU) resource;
  // The option of `ulimit` that sets it, and how many of the resource's units that counts as one.
  char option;
  rlim_t unit;
  std::string_view what;
  // A daemon has no use for more.
  rlim_t enough = RLIM_INFINITY;

  // Such as "`ulimit -u 40` limits the processes and threads", or empty if there is no limit.
  std::string Describe() const;
  // The hard limit of a process, or of this one for 0, counting up to `enough`. It is `enough` for
  // a process that cannot be asked.
  rlim_t HardLimitOf(int pid) const;
  // Whether this process's soft limit is under `enough`.
  bool IsLow() const;
};

inline constexpr ProcessLimit kTaskLimit = {RLIMIT_NPROC, 'u', 1, "processes and threads", 4096};
inline constexpr ProcessLimit kOpenFileLimit = {RLIMIT_NOFILE, 'n', 1, "open files", 4096};
// Linux's default, and what the planners and compilers are tested with.
inline constexpr ProcessLimit kStackLimit = {RLIMIT_STACK, 's', 1024, "stack", 8 << 20};
inline constexpr ProcessLimit kFileSizeLimit = {RLIMIT_FSIZE, 'f', 1024, "size of a file"};
inline constexpr ProcessLimit kCpuTimeLimit = {RLIMIT_CPU, 't', 1, "CPU time"};
inline constexpr ProcessLimit kAddressSpaceLimit = {RLIMIT_AS, 'v', 1024, "address space"};
inline constexpr ProcessLimit kDataLimit = {RLIMIT_DATA, 'd', 1024, "memory"};

// Those that a job may set for itself, and that would make another job's compiles fail.
inline constexpr std::array kJobLimits = {kTaskLimit,     kOpenFileLimit, kStackLimit,
                                          kFileSizeLimit, kCpuTimeLimit,  kAddressSpaceLimit,
                                          kDataLimit};

// The limits that can be behind this value of errno, each after "; ". Empty if there is none.
std::string LimitsBehind(int error);

// RESOURCE_EXHAUSTED, with the limit, unless this many more threads can start. gRPC aborts or hangs
// when one of its own cannot, so ask first.
absl::Status CheckRoomForThreads(int count);

// The most threads that gRPC starts in a process on this machine.
int GrpcThreads();

}  // namespace kcd
