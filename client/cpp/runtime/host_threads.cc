#include "client/cpp/runtime/host_threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <system_error>
#include <thread>

#include "base/environment.h"
#include "base/file.h"
#include "client/cpp/common/fork_gate.h"

namespace kcd::client {
namespace {

constexpr long kMostThreads = 1024;

// Threads take long stretches at first, which keeps them off each other's pages, and short ones at
// the end, so that they finish together.
struct ParallelLoop {
  const std::function<void(uint32_t)>& work;
  const uint32_t count;
  const uint32_t threads;
  std::atomic<uint32_t> next = 0;

  static void Help(void* loop) {
    auto& [work, count, threads, next] = *static_cast<ParallelLoop*>(loop);
    for (uint32_t first = next; first < count;) {
      const uint32_t end = first + std::max((count - first) / (2 * threads), 1U);
      if (!next.compare_exchange_weak(first, end)) continue;
      for (; first < end; ++first) work(first);
    }
  }
};

struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*max_threads)() = nullptr;
};

OpenMp FindOpenMp() {
  void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return {};
  return {reinterpret_cast<decltype(OpenMp::parallel)>(dlsym(library, "GOMP_parallel")),
          reinterpret_cast<decltype(OpenMp::max_threads)>(dlsym(library, "omp_get_max_threads"))};
}

uint32_t OwnThreadCount() {
  long count = std::strtol(VariableOrEmpty("OMP_NUM_THREADS").c_str(), nullptr, 10);
  if (cpu_set_t cpus; count < 1 && sched_getaffinity(0, sizeof cpus, &cpus) == 0) {
    count = CPU_COUNT(&cpus);
  }
  return std::clamp(count, 1L, kMostThreads);
}

// A pool's threads start when they are first needed, and never end.
class Pool {
 public:
  uint32_t threads() const { return threads_; }

  // A caller that finds the pool busy works alone.
  void Run(ParallelLoop& loop) {
    std::unique_lock lock(mutex_);
    const bool shared = loop_ == nullptr;
    if (shared) {
      loop_ = &loop;
      for (places_ = loop.threads - 1; started_ < places_ && StartThread();) ++started_;
      for (uint32_t i = 0; i < places_; ++i) wanted_.notify_one();
    }
    lock.unlock();
    ParallelLoop::Help(&loop);
    if (!shared) return;
    lock.lock();
    places_ = 0;
    left_.wait(lock, [this] { return helping_ == 0; });
    loop_ = nullptr;
  }

 private:
  bool StartThread() {
    try {
      std::thread(&Pool::Serve, this).detach();
      return true;
    } catch (const std::system_error&) {
      return false;
    }
  }

  void Serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      wanted_.wait(lock, [this] { return places_ > 0; });
      --places_;
      ++helping_;
      lock.unlock();
      ParallelLoop::Help(loop_);
      lock.lock();
      if (--helping_ == 0) left_.notify_one();
    }
  }

  const uint32_t threads_ = OwnThreadCount();
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::condition_variable left_;
  ParallelLoop* loop_ = nullptr;
  uint32_t started_ = 0;
  // How many more threads may join the loop, and how many are working on it.
  uint32_t places_ = 0;
  uint32_t helping_ = 0;
};

// Linux flags a process that was forked and has run no program since.
bool ForkedBeforeLoading() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  const std::string stat = ReadFile("/proc/self/stat", 4096).value_or("");
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  return !(fields >> flags) || (flags & kForkedWithoutExec) != 0;
}

std::atomic<Pool*> the_pool = nullptr;
// A forked process has none of its parent's threads, and OpenMP would wait for them for ever.
bool forked = ForkedBeforeLoading();
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] {
  the_pool = nullptr;
  forked = true;
});

Pool& ThePool() {
  Pool* pool = the_pool;
  if (pool != nullptr) return *pool;
  auto* made = new Pool;
  if (the_pool.compare_exchange_strong(pool, made)) return *made;
  delete made;
  return *pool;
}

}  // namespace

void ForEachInParallel(uint32_t count, const std::function<void(uint32_t)>& work) {
  if (count == 1) {
    work(0);
    return;
  }
  static const OpenMp open_mp = FindOpenMp();
  const bool found = open_mp.parallel && open_mp.max_threads;
  const uint32_t most = found ? open_mp.max_threads() : ThePool().threads();
  ParallelLoop loop{work, count, std::min(count, most)};
  // The loop may be long, and a child uses neither this pool nor OpenMP's.
  const OutsideForkGate outside;
  if (found && !forked) {
    // Ask for all of OpenMP's threads even for a short loop, since it ends those that a team leaves
    // out.
    open_mp.parallel(ParallelLoop::Help, &loop, most, 0);
  } else {
    ThePool().Run(loop);
  }
}

}  // namespace kcd::client
