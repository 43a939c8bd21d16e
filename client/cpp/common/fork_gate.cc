#include "client/cpp/common/fork_gate.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "base/awake_clock.h"

namespace kcd::client {
namespace {

// The gate's waits poll, so that it has no lock or queue of its own for a child to repair.
constexpr std::chrono::microseconds kPause{100};
// A thread inside may need a lock that the forking thread holds, such as the loader's. The fork
// then goes ahead after this long, since a child at risk is better than a parent that hangs.
constexpr std::chrono::seconds kLongestWait{30};

// Each thread inside has a seat, on cache lines of its own so that launches scale over threads.
// Seats are never freed, and a thread owns none while it is outside.
struct alignas(128) Seat {
  std::atomic<bool> taken = true;
  Seat* next = nullptr;
};

struct ThreadState {
  // The seat that the thread has, or else had last.
  Seat* seat = nullptr;
  bool inside = false;
  bool closed_gate = false;
};

std::atomic<Seat*> seats = nullptr;
std::atomic<int> pending_forks = 0;
thread_local ThreadState this_thread;

Seat* TakeAnySeat() {
  for (Seat* seat = seats; seat != nullptr; seat = seat->next) {
    if (!seat->taken && !seat->taken.exchange(true)) return seat;
  }
  auto* seat = new Seat{.next = seats};
  while (!seats.compare_exchange_weak(seat->next, seat)) {
  }
  return seat;
}

// A thread sits down and then looks for forks, and a fork announces itself and then looks at the
// seats. Both are sequentially consistent, so at least one sees the other.
void Enter(ThreadState& thread) {
  thread.inside = true;
  while (true) {
    if (!thread.seat || thread.seat->taken.exchange(true)) thread.seat = TakeAnySeat();
    // Another library's fork handler may call libkcd on the forking thread.
    if (pending_forks == 0 || thread.closed_gate) return;
    thread.seat->taken = false;
    while (pending_forks != 0) std::this_thread::sleep_for(kPause);
  }
}

void Leave(ThreadState& thread) {
  thread.seat->taken.store(false, std::memory_order_release);
  thread.inside = false;
}

// Returns where the thread was.
bool MoveTo(bool inside) {
  ThreadState& thread = this_thread;
  if (thread.inside == inside) return inside;
  inside ? Enter(thread) : Leave(thread);
  return !inside;
}

void BeforeFork() {
  if (this_thread.inside) return;
  this_thread.closed_gate = true;
  ++pending_forks;
  AwakeClock clock;
  for (const Seat* seat = seats; seat != nullptr; seat = seat->next) {
    while (seat->taken && clock.Read() < kLongestWait) std::this_thread::sleep_for(kPause);
  }
}

void AfterForkInParent() {
  if (this_thread.closed_gate) --pending_forks;
  this_thread.closed_gate = false;
}

void AfterForkInChild() {
  for (Seat* seat = seats; seat != nullptr; seat = seat->next) {
    seat->taken = this_thread.inside && seat == this_thread.seat;
  }
  pending_forks = 0;
  this_thread.closed_gate = false;
}

[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild);

}  // namespace

InsideForkGate::InsideForkGate() : was_inside_(MoveTo(/*inside=*/true)) {}
InsideForkGate::~InsideForkGate() { MoveTo(was_inside_); }

OutsideForkGate::OutsideForkGate() : was_inside_(MoveTo(/*inside=*/false)) {}
OutsideForkGate::~OutsideForkGate() { MoveTo(was_inside_); }

}  // namespace kcd::client
