#include "daemon/schedule/dispatcher.h"

#include <utility>

namespace kcd {
namespace {

constexpr size_t kQueuedJobsDescribed = 100;
// A kernel that does not compile, or cannot be shared, must not pass through a fleet host by host.
constexpr int kMostHoldersAwaited = 2;
// So that a live call's look-up stands behind no backlog.
constexpr size_t kMostBackgroundFetches = RemoteStore::kMostFetches / 4;

std::string Detail(const Job& job) {
  return fmt::format("{} {}", job.target, Hex(job.key).substr(0, 12));
}

}  // namespace

absl::Status StoppingError() {
  return absl::UnavailableError("the daemon is stopping; send the call again");
}

Dispatcher::Dispatcher(EventLoop& loop, const Settings& settings, Caches caches, Timeline& timeline,
                       Metrics& metrics, WorkerPool::Events events)
    : loop_(loop),
      caches_(caches),
      timeline_(timeline),
      metrics_(metrics),
      scheduler_(settings.max_queue),
      pool_(loop, settings,
            {.on_hello = std::move(events.on_hello),
             .on_idle = [this] { Pump(); },
             .on_broken = std::move(events.on_broken)}) {}

void Dispatcher::Compile(std::vector<Job> jobs, const Caller& caller, Done done) {
  struct Gathering {
    std::vector<Delivery> deliveries;
    size_t missing;
    Done done;
  };
  const auto gathering =
      std::make_shared<Gathering>(std::vector<Delivery>(jobs.size()), jobs.size(), std::move(done));

  if (!caller.owner) pool_.KeepUsersApart();
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto deliver = [gathering, i](Delivery delivery) {
      gathering->deliveries[i] = std::move(delivery);
      if (--gathering->missing == 0) gathering->done(std::move(gathering->deliveries));
    };
    jobs[i].queued_at = Clock::now();
    const Digest key = jobs[i].key;
    const bool remote = jobs[i].remote;
    const bool fetches = remote && caches_.remote.available() && !scheduler_.Find(key);
    if (refuse_all_ || (refuse_background_ && caller.background)) {
      deliver({StoppingError()});
    } else if (Blob module = jobs[i].no_cache ? nullptr : caches_.modules.FindInMemory(key)) {
      // An equal job has ended since the caller looked.
      deliver({std::move(module), v1::SERVED_FROM_MEMORY});
    } else if (std::optional<Outcome> refusal =
                   scheduler_.Submit(std::move(jobs[i]), caller, Clock::now(), deliver)) {
      // A refusal must be quick, so the call's other jobs share it.
      scheduler_.Cancel(caller.call, *refusal);
      for (size_t rest = i; rest < jobs.size(); ++rest) gathering->deliveries[rest] = {*refusal};
      gathering->done(std::move(gathering->deliveries));
      return;
    } else if (const std::optional<JobId> id = remote ? scheduler_.Find(key) : std::nullopt) {
      if (fetches) {
        scheduler_.Hold(*id);
        begun_[*id] = {"fetching"};
        held_unfetched_.insert(*id);
      }
      if (!caller.background && held_unfetched_.erase(*id) > 0) FetchOrQueue(*id);
    }
    Pump();
  }
}

void Dispatcher::Cancel(uint64_t call) { scheduler_.Cancel(call, absl::CancelledError()); }

void Dispatcher::RefuseBackground() {
  refuse_background_ = true;
  scheduler_.CancelBackground(StoppingError());
}

void Dispatcher::RefuseAll() {
  refuse_all_ = true;
  scheduler_.CancelAll(StoppingError());
}

void Dispatcher::Describe(v1::GetStatusResponse& status) const {
  status.set_queued(scheduler_.queued());
  pool_.Describe(status);
  const auto add = [&](JobId id, const Begun& begun) {
    const auto [job, callers, background] = scheduler_.Look(id);
    v1::JobStatus& described = *status.add_jobs();
    described.set_module(job.name);
    described.set_key(Hex(job.key));
    described.set_target(job.target);
    described.set_phase(begun.phase);
    described.set_phase_seconds(std::chrono::duration<double>(Clock::now() - begun.since).count());
    described.set_callers(callers);
    described.set_background(background);
    described.set_worker_pid(begun.worker);
  };
  size_t workerless = 0;
  for (const auto& [id, begun] : begun_) {
    if (scheduler_.Has(id) && (begun.worker || ++workerless <= kQueuedJobsDescribed)) {
      add(id, begun);
    }
  }
  for (const Turn& turn : cleared_) add(turn.id, {"queued", turn.job.queued_at});
  for (const JobId id : scheduler_.Front(kQueuedJobsDescribed)) {
    add(id, {"queued", scheduler_.Look(id).job.queued_at});
  }
}

// The job is held, so the scheduler drops it if its callers leave meanwhile.
void Dispatcher::Fetch(JobId id, const Job& job) {
  ++fetching_;
  begun_.try_emplace(id, Begun{"fetching"});
  caches_.remote.Fetch(job.key, [this, id, job](const RemoteCache::Answer& answer) {
    --fetching_;
    EndPhase(id, job);
    if (answer.value) {
      Keep(id, job, answer.value, v1::SERVED_FROM_REMOTE);
    } else if (scheduler_.Has(id)) {
      scheduler_.Resume(id, job);
    }
    Pump();
  });
}

// For a live job that is held.
void Dispatcher::FetchOrQueue(JobId id) {
  const Job& job = scheduler_.Look(id).job;
  if (fetching_ < RemoteStore::kMostFetches) {
    Fetch(id, job);
    return;
  }
  begun_.erase(id);
  scheduler_.Resume(id, job);
  queued_unfetched_.insert(id);
}

void Dispatcher::FetchMore() {
  while (!queued_unfetched_.empty() && fetching_ < RemoteStore::kMostFetches) {
    const JobId id = queued_unfetched_.extract(queued_unfetched_.begin()).value();
    if (!scheduler_.Has(id)) continue;
    scheduler_.Hold(id);
    Fetch(id, scheduler_.Look(id).job);
  }
  while (!held_unfetched_.empty() && fetching_ < kMostBackgroundFetches) {
    const JobId id = held_unfetched_.extract(held_unfetched_.begin()).value();
    if (scheduler_.Has(id)) {
      Fetch(id, scheduler_.Look(id).job);
    } else {
      begun_.erase(id);
    }
  }
}

void Dispatcher::Claim(const Turn& turn) {
  ++claiming_;
  begun_[turn.id] = {"claiming"};
  caches_.remote.Claim(turn.job.key, [this, turn](RemoteCache::Answer answer) {
    --claiming_;
    EndPhase(turn.id, turn.job);
    if (answer.value) {
      Keep(turn.id, turn.job, answer.value, v1::SERVED_FROM_REMOTE);
    } else if (answer.holder.empty()) {
      cleared_.push_back(turn);
    } else {
      AwaitOtherHost(turn, std::move(answer.holder));
    }
    Pump();
  });
}

void Dispatcher::AwaitOtherHost(const Turn& turn, std::string holder) {
  scheduler_.Hold(turn.id);
  begun_[turn.id] = {"waiting"};
  const auto wanted = [this, id = turn.id] { return scheduler_.Has(id); };
  caches_.remote.AwaitRelease(turn.job.key, std::move(holder), wanted,
                              [this, turn = turn](bool too_long) mutable {
                                EndPhase(turn.id, turn.job);
                                turn.job.holders_awaited += too_long ? kMostHoldersAwaited : 1;
                                if (scheduler_.Has(turn.id)) Fetch(turn.id, turn.job);
                              });
}

// A job that is claimed cannot be overtaken, so none in the background is claimed ahead.
bool Dispatcher::HasRoomForNext(size_t idle) const {
  const size_t taken = claiming_ + cleared_.size();
  if (taken < idle) return true;
  if (taken >= idle + caches_.remote.ClaimsAhead()) return false;
  const std::vector<JobId> next = scheduler_.Front(1);
  return !next.empty() && !scheduler_.Look(next[0]).background;
}

void Dispatcher::Pump() {
  FetchMore();
  while (true) {
    const size_t idle = pool_.IdleWorkers();
    if (idle > 0 && !cleared_.empty()) {
      const Turn turn = std::move(cleared_.front());
      cleared_.pop_front();
      Start(turn);
      continue;
    }
    auto next = HasRoomForNext(idle) ? scheduler_.Next() : std::nullopt;
    if (!next) break;
    Turn turn{next->first, std::move(next->second)};
    queued_unfetched_.erase(turn.id);
    timeline_.Record("queue", turn.job.name, turn.job.queued_at, Detail(turn.job));
    if (turn.job.remote && caches_.remote.available() &&
        turn.job.holders_awaited < kMostHoldersAwaited) {
      Claim(turn);
    } else {
      cleared_.push_back(std::move(turn));
    }
  }
  pool_.GrowFor(scheduler_.queued() + claiming_ + cleared_.size());
}

void Dispatcher::Start(const Turn& turn) {
  if (scheduler_.Look(turn.id).callers == 0) {
    GiveUpLease(turn.job);
    scheduler_.Requeue(turn.id);
    return;
  }
  const Clock::time_point now = Clock::now();
  const int worker = pool_.Run(turn.job, [this, turn](const std::optional<Outcome>& outcome) {
    OnOutcome(turn.id, turn.job, outcome);
  });
  begun_[turn.id] = {"compiling", now, worker};
}

// For a phase that is spent on the remote cache.
void Dispatcher::EndPhase(JobId id, const Job& job) {
  const Begun begun = begun_.extract(id).mapped();
  timeline_.Record(begun.phase, job.name, begun.since, Detail(job));
}

void Dispatcher::Observe(const Job& job, const Begun& begun, const Outcome& outcome) {
  const auto* failure = std::get_if<v1::CompileFailure>(&outcome);
  const std::string result = failure ? Word(failure->kind()) : "compiled";
  metrics_.CountCompile(result, begun.since - job.queued_at, Clock::now() - begun.since);
  timeline_.Record(fmt::format("worker {}", begun.worker), job.name, begun.since,
                   fmt::format("{} {}", Detail(job), result));
}

// The worker is free already. The job ends once it is stored, so that what a caller has been given
// outlives the daemon.
void Dispatcher::Keep(JobId id, const Job& job, const Blob& module, v1::ServedFrom from) {
  const Clock::time_point began = Clock::now();
  begun_[id] = {"storing", began};
  caches_.threads.Post([this, id, job, module, from, began] {
    if (!job.key_holds || job.key_holds()) {
      if (job.remote && from == v1::SERVED_FROM_COMPILED) {
        caches_.remote.store()->Publish(job.key, module);
      }
      caches_.modules.Keep(job.key, module, from);
    } else {
      GiveUpLease(job);
    }
    timeline_.Record("storing", job.name, began, Detail(job));
    loop_.Post([this, id, module, from] {
      begun_.erase(id);
      if (from == v1::SERVED_FROM_COMPILED) {
        scheduler_.Finish(id, module, Clock::now());
      } else if (scheduler_.Has(id)) {
        scheduler_.Supply(id, module, from);
      }
    });
  });
}

// From any thread.
void Dispatcher::GiveUpLease(const Job& job) const {
  if (job.remote) caches_.remote.store()->Release(job.key);
}

void Dispatcher::OnOutcome(JobId id, const Job& job, const std::optional<Outcome>& outcome) {
  if (outcome) Observe(job, begun_.at(id), *outcome);
  if (const Blob* module = outcome ? std::get_if<Blob>(&*outcome) : nullptr;
      module && !job.no_cache) {
    Keep(id, job, *module, v1::SERVED_FROM_COMPILED);
    return;
  }
  GiveUpLease(job);
  begun_.erase(id);
  if (outcome) {
    scheduler_.Finish(id, *outcome, Clock::now());
  } else {
    scheduler_.Requeue(id);
  }
  Pump();
}

}  // namespace kcd
