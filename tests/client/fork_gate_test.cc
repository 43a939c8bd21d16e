#include "client/cpp/common/fork_gate.h"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <latch>
#include <mutex>
#include <thread>

#include "tests/support/test.h"

namespace kcd::test {
namespace {

using client::InsideForkGate;

// Whether the fork is prompt, and `check` holds in the child.
template <class Check>
bool HoldsInChild(const Check& check) {
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    const InsideForkGate inside;
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0 && std::chrono::steady_clock::now() < limit;
}

TEST_CASE("No child inherits a lock that was taken inside the gate, whichever threads fork") {
  std::mutex mutex;
  const auto work = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const InsideForkGate outer;
      client::AllowingForks([] { const InsideForkGate reentered; });
      {
        const InsideForkGate nested;
      }
      const std::scoped_lock lock(mutex);
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  };
  const std::array workers{std::jthread(work), std::jthread(work), std::jthread(work)};
  std::atomic<int> failures = 0;
  const auto fork_often = [&] {
    for (int i = 0; i < 50; ++i) failures += HoldsInChild([&] { return mutex.try_lock(); }) ? 0 : 1;
  };
  std::thread other(fork_often);
  fork_often();
  other.join();
  CHECK(failures == 0);
}

TEST_CASE("A fork from inside the gate waits for no thread") {
  std::latch entered(1);
  std::latch forked(1);
  const std::jthread other([&] {
    const InsideForkGate inside;
    entered.count_down();
    forked.wait();
  });
  entered.wait();
  const InsideForkGate inside;
  // Nor does the child's own fork wait for the thread that it lacks.
  CHECK(HoldsInChild(
      [] { return client::AllowingForks([] { return HoldsInChild([] { return true; }); }); }));
  forked.count_down();
}

}  // namespace
}  // namespace kcd::test
