// The daemon's compiler processes.
//
// A worker gets none of the daemon's environment but LD_LIBRARY_PATH and the sanitizers' options,
// and dies with the daemon. One that is stopped for 2 s counts as dead. If limits leave no room for
// a worker, the pool stays smaller, and with no worker for 20 s the daemon exits.

#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "daemon/pool/job.h"
#include "daemon/pool/worker_process.h"
#include "daemon/runtime/event_loop.h"
#include "daemon/settings/settings.h"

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
  // Gets nothing if the worker was lost through no fault of the job's.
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

  // Call it before the first job of anyone but the daemon's own user. From then on, a worker that
  // has compiled a user's source compiles nothing else: what it makes is served to every user.
  void KeepUsersApart();

  void Describe(v1::GetStatusResponse& status) const;

 private:
  enum class State { kStarting, kIdle, kBusy, kLeaving };
  struct Worker;

  size_t Count(State state) const;
  void Replenish();
  absl::Status StartWorker();
  void OnStartFailure(const absl::Status& why, bool conclusive);
  void OnShortage(const absl::Status& why);
  void OnReport(Worker& worker, worker::Report report);
  void OnExit(Worker& worker, const WorkerProcess::Exit& exit);
  void BecomeIdle(Worker& worker);
  void OnRejection(Worker& worker, std::string log);
  void WatchLimits(Worker& worker);
  void GiveUpOnStopped(Worker& worker);
  void Abandon(Worker& worker, std::optional<Outcome> outcome);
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
  bool users_apart_ = false;
  int start_failures_ = 0;
  // What the last start lacked, and how many starts have lacked something with no worker left.
  absl::Status shortage_;
  int starved_starts_ = 0;
  Timer backoff_;
  uint64_t compiles_ = 0;
  uint64_t lost_ = 0;
};

}  // namespace kcd
