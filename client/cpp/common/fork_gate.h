// Keeps forks away from libkcd's work. A child has only the thread that forked, so a lock that
// another thread held, in libkcd or in a library under it, would stay locked there for good.
//
// A fork closes the gate, and waits until no other thread is inside. One that is made from inside,
// as by a driver that runs a program, waits for nobody: the others may need a lock that it holds.

#pragma once

namespace kcd::client {

// The thread is inside for this scope. Every call into libkcd that is more than an accessor has
// one, and they may nest.
class InsideForkGate {
 public:
  InsideForkGate();
  ~InsideForkGate();
  InsideForkGate(const InsideForkGate&) = delete;
  InsideForkGate& operator=(const InsideForkGate&) = delete;

 private:
  const bool was_inside_;
};

// Forks may happen during this scope, which is for a long wait or for the caller's code. The thread
// must hold no lock that a child would take, or that a thread inside waits for without polling.
class OutsideForkGate {
 public:
  OutsideForkGate();
  ~OutsideForkGate();
  OutsideForkGate(const OutsideForkGate&) = delete;
  OutsideForkGate& operator=(const OutsideForkGate&) = delete;

 private:
  const bool was_inside_;
};

// Calls `wait` outside the gate.
template <class Wait>
auto AllowingForks(const Wait& wait) {
  const OutsideForkGate outside;
  return wait();
}

}  // namespace kcd::client
