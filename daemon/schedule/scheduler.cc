#include "daemon/schedule/scheduler.h"

#include <algorithm>
#include <utility>

namespace kcd {
namespace {

// Longer than a compile may take, so that a second time-out still finds the first.
constexpr std::chrono::hours kStrikesKept{1};

}  // namespace

std::optional<Outcome> Scheduler::Submit(Job job, const Caller& caller, Clock::time_point now,
                                         Done done) {
  const auto equal = job.no_cache ? joinable_.end() : joinable_.find(job.key);
  const bool joins = equal != joinable_.end();
  const JobId id = joins ? equal->second : ++serial_;
  if (!joins) {
    if (std::optional<Outcome> refusal = Refusal(job, caller, now)) return refusal;
    if (!job.no_cache) joinable_.emplace(job.key, id);
    Count(flights_.emplace(id, Flight{std::move(job)}).first->second, +1);
  }

  Turns& turns = turns_[caller.background][caller.client];
  turns.last_round = std::max(turns.last_round, round_[caller.background]) + 1;
  ++turns.waits;
  const uint64_t arrival = ++serial_;

  Flight& flight = flights_.at(id);
  Count(flight, -1);
  Wait& wait = flight.waits[arrival];
  wait = {.caller = caller,
          .place = {caller.background, turns.last_round, arrival},
          .job = id,
          .from = joins ? v1::SERVED_FROM_JOINED : v1::SERVED_FROM_COMPILED,
          .done = std::move(done)};
  flight.live_waits += caller.background ? 0 : 1;
  Count(flight, +1);
  waits_by_call_.emplace(caller.call, &wait);
  if (flight.held) {
    held_places_.insert(wait.place);
  } else if (!flight.running) {
    queue_.emplace(wait.place, id);
  }
  return std::nullopt;
}

void Scheduler::Cancel(uint64_t call, const Outcome& why) {
  for (auto it = waits_by_call_.find(call); it != waits_by_call_.end();
       it = waits_by_call_.find(call)) {
    const JobId id = it->second->job;
    EndWait(*it->second, why);
    if (const Flight& flight = flights_.at(id); flight.waits.empty() && !flight.running) Forget(id);
  }
}

void Scheduler::CancelBackground(const absl::Status& why) {
  CancelIf([](const Caller& caller) { return caller.background; }, why);
}

void Scheduler::CancelAll(const absl::Status& why) {
  CancelIf([](const Caller&) { return true; }, why);
}

std::optional<std::pair<Scheduler::JobId, Job>> Scheduler::Next() {
  if (queue_.empty()) return std::nullopt;
  const auto [place, id] = *queue_.begin();
  // Rounds do not pass a held job, or a newcomer would stand behind all that come back.
  const auto held = held_places_.lower_bound({std::get<0>(place), 0, 0});
  const auto [background, round, arrival] =
      held == held_places_.end() ? place : std::min(place, *held);
  round_[background] = std::max(round_[background], round);

  Flight& flight = flights_.at(id);
  Count(flight, -1);
  flight.running = true;
  for (const auto& [unused, wait] : flight.waits) queue_.erase(wait.place);
  return std::pair(id, flight.job);
}

void Scheduler::Finish(JobId id, const Outcome& outcome, Clock::time_point now) {
  Flight& flight = flights_.at(id);
  const auto* failure = std::get_if<v1::CompileFailure>(&outcome);
  if (!failure || failure->kind() == v1::CompileFailure::KIND_REJECTED) {
    records_.erase(flight.job.key);
  } else if (Strike(flight.job.key, *failure, now) < kMaxStrikes &&
             failure->kind() == v1::CompileFailure::KIND_CRASHED) {
    Requeue(id);
    return;
  }
  while (!flight.waits.empty()) EndWait(flight.waits.begin()->second, outcome);
  Forget(id);
}

void Scheduler::Requeue(JobId id) {
  Flight& flight = flights_.at(id);
  if (flight.waits.empty()) {
    Forget(id);
    return;
  }
  flight.running = false;
  Count(flight, +1);
  for (auto& [arrival, wait] : flight.waits) {
    wait.place = {wait.caller.background, 0, arrival};
    queue_.emplace(wait.place, id);
  }
}

void Scheduler::Hold(JobId id) {
  Flight& flight = flights_.at(id);
  if (flight.waits.empty()) {
    Forget(id);
    return;
  }
  Count(flight, -1);
  flight.running = false;
  flight.held = true;
  Count(flight, +1);
  for (const auto& [arrival, wait] : flight.waits) {
    queue_.erase(wait.place);
    held_places_.insert(wait.place);
  }
}

void Scheduler::Resume(JobId id, Job job) {
  Flight& flight = flights_.at(id);
  flight.job = std::move(job);
  Count(flight, -1);
  flight.held = false;
  Count(flight, +1);
  for (const auto& [arrival, wait] : flight.waits) {
    held_places_.erase(wait.place);
    queue_.emplace(wait.place, id);
  }
}

void Scheduler::Supply(JobId id, const Blob& module, v1::ServedFrom from) {
  for (auto& [arrival, wait] : flights_.at(id).waits) wait.from = from;
  Finish(id, module, {});
}

std::optional<Scheduler::JobId> Scheduler::Find(const Digest& key) const {
  const auto found = joinable_.find(key);
  return found == joinable_.end() ? std::nullopt : std::optional(found->second);
}

Scheduler::View Scheduler::Look(JobId id) const {
  const Flight& flight = flights_.at(id);
  return {flight.job, flight.waits.size(), flight.live_waits == 0};
}

std::vector<Scheduler::JobId> Scheduler::Front(size_t count) const {
  std::vector<JobId> front;
  for (auto it = queue_.begin(); it != queue_.end() && front.size() < count; ++it) {
    if (std::ranges::count(front, it->second) == 0) front.push_back(it->second);
  }
  return front;
}

std::optional<Outcome> Scheduler::Refusal(const Job& job, const Caller& caller,
                                          Clock::time_point now) const {
  if (const auto found = records_.find(job.key); found != records_.end()) {
    const Record& record = found->second;
    if (record.strikes >= kMaxStrikes && now < record.last + kRefusal) {
      v1::CompileFailure failure = record.failure;
      failure.set_message(fmt::format(
          "this kernel has cost {} workers and is refused for {} s more: {}", record.strikes,
          std::chrono::ceil<std::chrono::seconds>(record.last + kRefusal - now).count(),
          failure.message()));
      return failure;
    }
  }
  // Background jobs must not keep live ones out, and nor must one client's keep out another's few.
  const auto own = turns_[0].find(caller.client);
  const size_t waits = own == turns_[0].end() ? 0 : own->second.waits;
  const size_t room =
      !caller.background && waits < max_queued_ / 100 ? 2 * max_queued_ : max_queued_;
  if ((caller.background ? queued_ : queued_live_) >= room) {
    return absl::ResourceExhaustedError(
        fmt::format("the queue is at its limit of {} jobs; try again later, or raise --max-queue",
                    max_queued_));
  }
  return std::nullopt;
}

int Scheduler::Strike(const Digest& key, const v1::CompileFailure& failure, Clock::time_point now) {
  std::erase_if(records_, [&](const auto& old) { return old.second.last + kStrikesKept < now; });
  Record& record = records_[key];
  record.last = now;
  record.failure = failure;
  return ++record.strikes;
}

void Scheduler::CancelIf(const std::function<bool(const Caller&)>& chosen,
                         const absl::Status& why) {
  std::vector<uint64_t> calls;
  for (const auto& [call, wait] : waits_by_call_) {
    if (chosen(wait->caller)) calls.push_back(call);
  }
  for (const uint64_t call : calls) Cancel(call, why);
}

void Scheduler::EndWait(Wait& wait, const Outcome& outcome) {
  const Caller& caller = wait.caller;
  wait.done({outcome, wait.from});

  queue_.erase(wait.place);
  held_places_.erase(wait.place);
  const auto [first, last] = waits_by_call_.equal_range(caller.call);
  waits_by_call_.erase(std::find_if(first, last, [&](auto& own) { return own.second == &wait; }));
  auto& turns = turns_[caller.background];
  if (--turns.at(caller.client).waits == 0) turns.erase(caller.client);

  Flight& flight = flights_.at(wait.job);
  const uint64_t arrival = std::get<2>(wait.place);
  Count(flight, -1);
  flight.live_waits -= caller.background ? 0 : 1;
  flight.waits.erase(arrival);
  Count(flight, +1);
}

void Scheduler::Forget(JobId id) {
  const Flight& flight = flights_.at(id);
  Count(flight, -1);
  if (!flight.job.no_cache) joinable_.erase(flight.job.key);
  flights_.erase(id);
}

void Scheduler::Count(const Flight& flight, int sign) {
  if (flight.running) return;
  queued_ += sign;
  if (flight.held) held_ += sign;
  if (flight.live_waits > 0) queued_live_ += sign;
}

}  // namespace kcd
