#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "daemon/monitor/metrics.h"
#include "daemon/monitor/timeline.h"
#include "daemon/pool/worker_pool.h"
#include "daemon/runtime/event_loop.h"
#include "daemon/schedule/scheduler.h"
#include "daemon/store/module_cache.h"
#include "daemon/store/remote_cache.h"

namespace kcd {

// Carries jobs from the scheduler to the workers, and their results to the caches and back. For
// the loop's thread.
//
// With a remote cache, a new job is fetched before it queues, so a hit waits for no worker. It is
// claimed only when its turn has come, so a lease never covers a wait in the queue, and hosts that
// miss together divide the work. While another host has the lease, the job takes no worker here.
// In a burst, a live job queues while it awaits its fetch: if its turn comes first, the claim reads
// the entry.
class Dispatcher {
 public:
  struct Caches {
    ModuleCache& modules;
    RemoteCache& remote;
    // Where to wait for the disk.
    ThreadPool& threads;
  };
  // Called once, with a delivery for each job in order.
  using Done = std::function<void(std::vector<Delivery>)>;

  // It supplies `events.on_idle` itself.
  Dispatcher(EventLoop& loop, const Settings& settings, Caches caches, Timeline& timeline,
             Metrics& metrics, WorkerPool::Events events);

  // For jobs, at least one, that missed the caches.
  void Compile(std::vector<Job> jobs, const Caller& caller, Done done);

  void Cancel(uint64_t call);

  // End the background calls, or all calls, with UNAVAILABLE, and those that come later too.
  void RefuseBackground();
  void RefuseAll();

  void Describe(v1::GetStatusResponse& status) const;

 private:
  using JobId = Scheduler::JobId;

  // A job that is out of the queue. `worker` is 0 unless it is compiling.
  struct Begun {
    const char* phase;
    Clock::time_point since = Clock::now();
    int worker = 0;
  };
  struct Turn {
    JobId id;
    Job job;
  };

  void Fetch(JobId id, const Job& job);
  void FetchOrQueue(JobId id);
  void FetchMore();
  void Claim(const Turn& turn);
  void AwaitOtherHost(const Turn& turn, std::string holder);
  bool HasRoomForNext(size_t idle) const;
  void Pump();
  void Start(const Turn& turn);
  void EndPhase(JobId id, const Job& job);
  void Observe(const Job& job, const Begun& begun, const Outcome& outcome);
  void Keep(JobId id, const Job& job, const Blob& module, v1::ServedFrom from);
  void GiveUpLease(const Job& job) const;
  void OnOutcome(JobId id, const Job& job, const std::optional<Outcome>& outcome);

  EventLoop& loop_;
  const Caches caches_;
  Timeline& timeline_;
  Metrics& metrics_;
  Scheduler scheduler_;
  std::map<JobId, Begun> begun_;
  // Look-ups that are under way, and the jobs that wait for theirs, oldest first: live ones in the
  // queue, and background ones held.
  size_t fetching_ = 0;
  std::set<JobId> queued_unfetched_;
  std::set<JobId> held_unfetched_;
  // Jobs whose turn has come: those that await the answer to a claim, and those that await a
  // worker.
  size_t claiming_ = 0;
  std::deque<Turn> cleared_;
  WorkerPool pool_;
  bool refuse_background_ = false;
  bool refuse_all_ = false;
};

// What a call gets from a daemon that is stopping.
absl::Status StoppingError();

}  // namespace kcd
