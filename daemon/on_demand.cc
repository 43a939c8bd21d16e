#include "daemon/on_demand.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>

#include "base/private_folder.h"
#include "base/process_limits.h"
#include "base/unix_socket.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

// Only a privileged process can raise a hard limit.
void Raise(const ProcessLimit& job_limit) {
  rlimit limit{};
  getrlimit(job_limit.resource, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(job_limit.resource, &limit);
  if (!job_limit.IsLow()) return;
  limit = {job_limit.enough, job_limit.enough};
  setrlimit(job_limit.resource, &limit);
}

void RaiseLimits() {
  std::ranges::for_each(kJobLimits, Raise);
  // The stack's limit is also the size of each new thread's stack, which the C library read before
  // main.
  rlimit stack{};
  getrlimit(RLIMIT_STACK, &stack);
  stack.rlim_cur = kStackLimit.HardLimitOf(0);
  setrlimit(RLIMIT_STACK, &stack);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack.rlim_cur);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

// Each may be refused, and the kernel keeps the affinity within the cgroup's CPUs.
void ResetScheduling() {
  std::array<cpu_set_t, 16> every_cpu;  // One holds only 1024 CPUs.
  std::memset(every_cpu.data(), 0xff, sizeof every_cpu);
  sched_setaffinity(0, sizeof every_cpu, every_cpu.data());
  const sched_param ordinary{};
  sched_setscheduler(0, SCHED_OTHER, &ordinary);
  setpriority(PRIO_PROCESS, 0, 0);
  constexpr int kOfProcess = 1, kFollowsNiceness = 0;
  syscall(SYS_ioprio_set, kOfProcess, 0, kFollowsNiceness);
}

}  // namespace

void LeaveStartersJob(Settings& settings) {
  RaiseLimits();
  ResetScheduling();
  umask(S_IRWXG | S_IRWXO);
  std::error_code as_given;
  settings.cache_dir = fs::absolute(settings.cache_dir, as_given);
  settings.ready_dir = fs::absolute(settings.ready_dir, as_given);
  for (fs::path& path : settings.prefetch) path = fs::absolute(path, as_given);
  std::ignore = chdir("/");
}

void MoveLogTo(const fs::path& socket) {
  const absl::StatusOr<UniqueFd> log = OpenPrivateFile(LogPathOf(socket), O_APPEND);
  if (!log.ok()) return;
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(log->get(), stream);
}

}  // namespace kcd
