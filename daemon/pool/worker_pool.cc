#include "daemon/pool/worker_pool.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "base/units.h"
#include "daemon/monitor/finding.h"
#include "daemon/pool/compile_clock.h"
#include "daemon/runtime/log.h"
#include "daemon/runtime/machine.h"

namespace kcd {
namespace {

using std::chrono_literals::operator""ms;
using Failure = v1::CompileFailure;

// An address-space limit would act at once, but NVRTC answers a failed allocation with a crash or
// with a complaint about the source, and neither tells the user what happened.
constexpr auto kLimitCheckPeriod = 25ms;
// Finding a host compiler's processes costs more.
constexpr auto kGroupCheckPeriod = 200ms;
// Enough to read NVRTC from a cold network file system.
constexpr std::chrono::minutes kStartTimeout{2};
// A worker that is stopped for this long while the daemon runs is not part of a suspended job.
constexpr std::chrono::seconds kLongestStop{2};
// A lack of descriptors or processes may pass, but calls do not wait for ever with no worker.
constexpr std::chrono::seconds kShortagePause{1};
constexpr int kMaxStarvedStarts = 20;
constexpr auto kBackoffStep = 50ms;
constexpr int kMaxStartFailures = 10;

Failure MakeFailure(Failure::Kind kind, std::string message) {
  Failure failure;
  failure.set_kind(kind);
  failure.set_message(std::move(message));
  return failure;
}

Failure Rejection(std::string log) {
  std::string_view line = log;
  if (const size_t error = line.find("error"); error != line.npos) {
    line.remove_prefix(line.rfind('\n', error) + 1);
  }
  constexpr size_t kLongestLine = 300;
  line = line.substr(0, std::min(line.find('\n'), kLongestLine));
  Failure failure =
      MakeFailure(Failure::KIND_REJECTED,
                  fmt::format("the compiler refused the kernel, and its log has the details: {}",
                              Printable(line)));
  failure.set_log(std::move(log));
  return failure;
}

}  // namespace

struct WorkerPool::Worker {
  explicit Worker(EventLoop& loop) : timer(loop) {}

  std::unique_ptr<WorkerProcess> process;
  State state = State::kStarting;
  // Bounds the present state.
  Timer timer;
  uint64_t compiles = 0;
  bool ran_users_source = false;
  // What it said before it gave up.
  std::string complaint;
  // While it is busy.
  Done done;
  bool accepted = false;
  bool starts_programs = false;
  std::optional<CompileClock> clock;
};

WorkerPool::WorkerPool(EventLoop& loop, const Settings& settings, Events events)
    : loop_(loop),
      settings_(settings),
      events_(std::move(events)),
      warming_at_once_(std::max<size_t>(UsableCpus(), 2) - 1),
      backoff_(loop) {
  ScratchFolder::RemoveAbandoned();
  Replenish();
}

WorkerPool::~WorkerPool() {
  // All die at once, and each is then reaped in turn.
  for (Worker& worker : workers_) worker.process->Kill();
}

size_t WorkerPool::IdleWorkers() const { return Count(State::kIdle); }

int WorkerPool::Run(const Job& job, Done done) {
  // Always the first, so that under a light load the last ones stay idle and leave.
  Worker& worker = *std::ranges::find(workers_, State::kIdle, &Worker::state);
  worker.state = State::kBusy;
  worker.done = std::move(done);
  worker.accepted = false;
  worker.starts_programs = ParseTarget(job.target).value_or(Target{}).IsHost();
  worker.ran_users_source |= job.users_source;

  worker::Order order;
  order.set_target(job.target);
  *order.mutable_inputs() = *job.inputs;
  worker.process->Send(order);
  worker.clock.emplace(UsageOfProcess(worker.process->pid()));
  WatchLimits(worker);
  return worker.process->pid();
}

void WorkerPool::GrowFor(size_t jobs) {
  if (!ever_warm_) return;
  wanted_ = std::clamp(Count(State::kBusy) + jobs, wanted_, settings_.workers);
  Replenish();
}

void WorkerPool::KeepUsersApart() {
  if (std::exchange(users_apart_, true)) return;
  for (Worker& worker : workers_) {
    if (worker.state == State::kIdle && worker.ran_users_source) Retire(worker);
  }
}

void WorkerPool::Describe(v1::GetStatusResponse& status) const {
  status.set_compiles(compiles_);
  status.set_workers_lost(lost_);
  for (const Worker& worker : workers_) {
    if (worker.state == State::kLeaving) continue;
    v1::WorkerStatus& described = *status.add_workers();
    described.set_pid(worker.process->pid());
    described.set_compiles(worker.compiles);
    described.set_state(worker.state == State::kStarting ? "starting"
                        : worker.state == State::kIdle   ? "idle"
                                                         : "busy");
    if (const int pid = worker.process->pid(); UsageOfProcess(pid).stopped) {
      AddFinding(status, "workers",
                 fmt::format("worker {0} is stopped, and is replaced when a compile needs it; "
                             "resume it with `kill -CONT {0}`",
                             pid));
    }
  }
  if (!shortage_.ok()) AddFinding(status, "workers", Message(shortage_));
}

size_t WorkerPool::Count(State state) const {
  return std::ranges::count(workers_, state, &Worker::state);
}

void WorkerPool::Replenish() {
  while (!backoff_.pending() && workers_.size() - Count(State::kLeaving) < wanted_) {
    const absl::Status status = StartWorker();
    if (status.ok()) {
      shortage_ = absl::OkStatus();
      starved_starts_ = 0;
    } else if (ever_warm_ && (absl::IsResourceExhausted(status) || absl::IsUnavailable(status))) {
      OnShortage(status);
    } else {
      OnStartFailure(status, /*conclusive=*/true);
    }
  }
}

absl::Status WorkerPool::StartWorker() {
  Worker& worker = workers_.emplace_back(loop_);
  auto process = WorkerProcess::Start(
      loop_, settings_,
      {.on_report = [this, &worker](worker::Report report) { OnReport(worker, std::move(report)); },
       .on_exit = [this, &worker](const WorkerProcess::Exit& exit) { OnExit(worker, exit); }});
  if (!process.ok()) {
    workers_.pop_back();
    return process.status();
  }
  worker.process = *std::move(process);
  worker.timer.StartLimit(kStartTimeout, [&worker] {
    worker.complaint = fmt::format("a worker was not ready in {}", FormatDuration(kStartTimeout));
    worker.process->Kill();
  });
  return absl::OkStatus();
}

void WorkerPool::OnStartFailure(const absl::Status& why, bool conclusive) {
  if (conclusive) start_failures_ = std::min(start_failures_ + 1, kMaxStartFailures);
  backoff_.Start(kBackoffStep * (start_failures_ + 1), [this] { Replenish(); });
  const bool none_left = Count(State::kIdle) + Count(State::kBusy) == 0;
  if (conclusive && none_left && (!ever_warm_ || start_failures_ == kMaxStartFailures)) {
    events_.on_broken(why);
  } else if (start_failures_ < kMaxStartFailures) {
    LogWarning("{}", Message(why));
  }
}

void WorkerPool::OnShortage(const absl::Status& why) {
  if (std::exchange(shortage_, why).ok()) LogWarning("{}", Message(why));
  const bool none_left = workers_.size() == Count(State::kLeaving);
  if (none_left && ++starved_starts_ == kMaxStarvedStarts) events_.on_broken(why);
  backoff_.Start(none_left && starved_starts_ == 1 ? kBackoffStep : kShortagePause, [this] {
    if (workers_.size() - Count(State::kLeaving) >= wanted_) shortage_ = absl::OkStatus();
    Replenish();
  });
}

void WorkerPool::OnReport(Worker& worker, worker::Report report) {
  const bool starting = worker.state == State::kStarting;
  const bool busy = worker.state == State::kBusy;
  if (starting && report.has_hello()) {
    if (!events_.on_hello(report.hello())) {
      worker.complaint = "a worker loaded another compiler than the daemon serves";
      worker.process->Kill();
    }
  } else if (starting && report.has_ready()) {
    start_failures_ = 0;
    ever_warm_ = true;
    if (filling_) {
      wanted_ = std::clamp(Count(State::kIdle) + Count(State::kBusy) + 1 + warming_at_once_,
                           wanted_, settings_.workers);
      filling_ = wanted_ < settings_.workers;
    }
    BecomeIdle(worker);
    Replenish();
  } else if (busy && report.has_accepted()) {
    worker.accepted = true;
    ++worker.compiles;
    ++compiles_;
  } else if (busy && report.has_compiled()) {
    Complete(worker, MakeBlob(std::move(*report.mutable_compiled())));
  } else if (busy && report.has_rejected()) {
    OnRejection(worker, std::move(*report.mutable_rejected()));
  } else {
    worker.complaint = report.fatal();
    worker.process->Kill();
  }
}

void WorkerPool::OnExit(Worker& worker, const WorkerProcess::Exit& exit) {
  const std::string event = fmt::format("worker {} {}", worker.process->pid(), exit.description);
  const State state = worker.state;
  const std::string complaint = std::move(worker.complaint);
  const Done done = std::move(worker.done);
  const bool accepted = worker.accepted;
  workers_.remove_if([&](const Worker& other) { return &other == &worker; });
  if (state == State::kLeaving) return;

  ++lost_;
  if (state == State::kStarting) {
    OnStartFailure(
        FailedPrecondition("{}", complaint.empty() ? event + " at its start" : complaint),
        !complaint.empty() || !exit.from_outside);
  } else {
    LogWarning("{}", event);
  }
  Replenish();
  if (state != State::kBusy) return;
  if (!accepted) {
    done(std::nullopt);
    return;
  }
  done(MakeFailure(Failure::KIND_CRASHED,
                   fmt::format("the compiler {} while it compiled this kernel; check that the host "
                               "has free memory, or try another NVRTC with --nvrtc",
                               exit.description)));
}

void WorkerPool::BecomeIdle(Worker& worker) {
  worker.state = State::kIdle;
  worker.timer.Start(settings_.worker_idle, [this, &worker] {
    if (wanted_ <= settings_.min_workers) return;
    --wanted_;
    filling_ = false;
    Retire(worker);
  });
  events_.on_idle();
}

// A worker's right to write is bound to its scratch folder, so only a new worker can have another.
void WorkerPool::OnRejection(Worker& worker, std::string log) {
  const ScratchFolder& scratch = worker.process->scratch();
  if (worker.starts_programs && scratch.IsGone()) {
    LogInfo("replacing worker {}, whose scratch folder was removed", worker.process->pid());
    Abandon(worker, std::nullopt);
  } else if (worker.starts_programs && scratch.path().empty()) {
    Abandon(worker, Rejection(std::move(log)));
  } else {
    Complete(worker, Rejection(std::move(log)));
  }
}

void WorkerPool::WatchLimits(Worker& worker) {
  const auto period = worker.starts_programs ? kGroupCheckPeriod : kLimitCheckPeriod;
  worker.timer.Start(period, [this, &worker] {
    const int pid = worker.process->pid();
    const ProcessUsage usage = worker.starts_programs ? UsageOfGroup(pid) : UsageOfProcess(pid);
    worker.clock->Advance(usage);
    Failure failure;
    if (usage.private_bytes > settings_.worker_memory) {
      failure = MakeFailure(Failure::KIND_OUT_OF_MEMORY,
                            fmt::format("the compile passed the memory limit of {}; simplify the "
                                        "kernel, or raise the daemon's --worker-memory",
                                        FormatSize(settings_.worker_memory)));
    } else if (worker.clock->counted() >= settings_.compile_timeout) {
      failure = MakeFailure(Failure::KIND_TIMED_OUT,
                            fmt::format("the compile passed the time limit of {}; simplify the "
                                        "kernel, or raise the daemon's --compile-timeout",
                                        FormatDuration(settings_.compile_timeout)));
    } else if (worker.clock->stopped_for() >= kLongestStop) {
      GiveUpOnStopped(worker);
      return;
    } else {
      WatchLimits(worker);
      return;
    }
    LogWarning("killing worker {}: {}", pid, failure.message());
    ++lost_;
    Abandon(worker, std::move(failure));
  });
}

void WorkerPool::GiveUpOnStopped(Worker& worker) {
  LogWarning("killing worker {}, which was stopped and not resumed", worker.process->pid());
  ++lost_;
  // Or else the job would wait as long for each of them.
  for (Worker& other : workers_) {
    if (other.state == State::kIdle && UsageOfProcess(other.process->pid()).stopped) Retire(other);
  }
  std::optional<Outcome> outcome;
  if (worker.accepted) {
    outcome = MakeFailure(Failure::KIND_CRASHED,
                          "the compiler was stopped by a signal while it compiled this kernel, and "
                          "was not resumed; find what stops the daemon's workers");
  }
  Abandon(worker, std::move(outcome));
}

void WorkerPool::Abandon(Worker& worker, std::optional<Outcome> outcome) {
  Retire(worker);
  std::exchange(worker.done, nullptr)(std::move(outcome));
}

void WorkerPool::Complete(Worker& worker, Outcome outcome) {
  std::exchange(worker.done, nullptr)(std::move(outcome));
  // What a worker still holds would count against the next compile.
  if (worker.compiles >= settings_.worker_compiles || (users_apart_ && worker.ran_users_source) ||
      UsageOfProcess(worker.process->pid()).private_bytes > settings_.worker_memory / 2) {
    Retire(worker);
  } else {
    BecomeIdle(worker);
  }
}

void WorkerPool::Retire(Worker& worker) {
  worker.state = State::kLeaving;
  worker.timer.Cancel();
  worker.process->Kill();
  Replenish();
}

}  // namespace kcd
