#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "daemon/event_loop.h"
#include "daemon/job.h"
#include "daemon/settings.h"
#include "daemon/worker_process.h"

namespace kcd {

// Keeps workers running and warm, holds each compile to its limits, and replaces what dies. For
// the loop's thread.
class WorkerPool {
 public:
  struct Events {
    // A worker has loaded its compiler. False if that is not the one that the daemon serves.
    std::function<bool(const worker::Hello&)> on_hello;
    // Run may be possible now.
    Task on_idle;
    // Workers cannot start.
    std::function<void(const absl::Status&)> on_broken;
  };
  // Gets nothing if the worker was lost before it began.
  using Done = std::function<void(std::optional<Outcome>)>;

  // Starts one worker, which is warm sooner alone. The rest follow, never so many at once that they
  // leave no CPU for the first compile, unless jobs are waiting for them.
  WorkerPool(EventLoop& loop, const Settings& settings, Events events);
  ~WorkerPool();

  size_t IdleWorkers() const;

  // Needs an idle worker, whose pid it returns. `done` is called later, unless the pool is
  // destroyed first.
  int Run(const Job& job, Done done);

  // Undoes shrinking, as far as `jobs` that found no idle worker call for.
  void GrowFor(size_t jobs);

  void Describe(v1::GetStatusResponse& status) const;

 private:
  enum class State { kStarting, kIdle, kBusy, kLeaving };
  struct Worker;

  size_t Count(State state) const;
  void Replenish();
  absl::Status StartWorker();
  void OnStartFailure(const absl::Status& why, bool conclusive);
  void OnReport(Worker& worker, worker::Report report);
  void OnExit(Worker& worker, const WorkerProcess::Exit& exit);
  void BecomeIdle(Worker& worker);
  void WatchLimits(Worker& worker, Clock::time_point deadline);
  void Complete(Worker& worker, Outcome outcome);
  void Retire(Worker& worker);

  EventLoop& loop_;
  const Settings& settings_;
  const Events events_;
  const size_t warming_at_once_;
  std::list<Worker> workers_;
  size_t wanted_ = 1;
  bool ever_warm_ = false;
  bool filling_ = true;
  int start_failures_ = 0;
  Timer backoff_;
  uint64_t compiles_ = 0;
  uint64_t lost_ = 0;
};

}  // namespace kcd
