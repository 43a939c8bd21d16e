#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "daemon/pool/job.h"

namespace kcd {

// Decides which job runs next, and who hears of its end. It does no I/O and reads no clock. For
// one thread.
//
// What queues is not a job but each caller's wait for it, and a job runs when the first of its
// waits reaches the front. So a live caller who joins a background job lifts it, and a caller who
// leaves takes only its own place away.
class Scheduler {
 public:
  // Called once, and must not call the scheduler.
  using Done = std::function<void(Delivery)>;
  using JobId = uint64_t;

  // A job that has cost this many workers is refused until kRefusal after the last.
  static constexpr int kMaxStrikes = 2;
  static constexpr std::chrono::seconds kRefusal{60};

  explicit Scheduler(size_t max_queued) : max_queued_(max_queued) {}

  // Joins an equal job, or queues this one. If it can do neither, it returns why and drops `done`.
  std::optional<Outcome> Submit(Job job, const Caller& caller, Clock::time_point now, Done done);

  // Ends the waits of a call, or of all background calls, with `why`. A queued job that nobody
  // wants is dropped. A running one goes on, so that a caller with a short deadline gains by
  // trying again.
  void Cancel(uint64_t call, const Outcome& why);
  void CancelBackground(const absl::Status& why);
  void CancelAll(const absl::Status& why);

  // Takes the next job off the queue. It runs until Finish or Requeue.
  std::optional<std::pair<JobId, Job>> Next();

  // A first crash puts the job back at the front. Any other outcome goes to all who wait.
  void Finish(JobId id, const Outcome& outcome, Clock::time_point now);

  // Puts back at the front a job that no worker began.
  void Requeue(JobId id);

  // Keeps a queued or running job from the workers until Resume or Supply. It counts towards the
  // limit, can be joined, and is dropped if nobody wants it any more.
  void Hold(JobId id);
  // Gives its callers their places back. `job` takes the place of the one that was submitted.
  void Resume(JobId id, Job job);
  // Ends a job that needed no compile after all.
  void Supply(JobId id, const Blob& module, v1::ServedFrom from);

  // The job that one with this key would join.
  std::optional<JobId> Find(const Digest& key) const;
  bool Has(JobId id) const { return flights_.contains(id); }

  // Held jobs aside.
  size_t queued() const { return queued_ - held_; }

  struct View {
    const Job& job;
    size_t callers;
    bool background;
  };
  // Of a job that it has.
  View Look(JobId id) const;
  // Up to `count` queued jobs, in the order in which they would run.
  std::vector<JobId> Front(size_t count) const;

 private:
  // Background last; then by round, in which each client has one turn; then by arrival.
  using Place = std::tuple<bool, uint64_t, uint64_t>;

  struct Wait {
    Caller caller;
    Place place;
    JobId job;
    v1::ServedFrom from;
    Done done;
  };
  struct Flight {
    Job job;
    // By arrival.
    std::map<uint64_t, Wait> waits;
    size_t live_waits = 0;
    bool running = false;
    bool held = false;
  };
  struct Turns {
    uint64_t last_round = 0;
    size_t waits = 0;
  };
  struct Record {
    int strikes = 0;
    Clock::time_point last;
    v1::CompileFailure failure;
  };

  std::optional<Outcome> Refusal(const Job& job, const Caller& caller, Clock::time_point now) const;
  int Strike(const Digest& key, const v1::CompileFailure& failure, Clock::time_point now);
  void CancelIf(const std::function<bool(const Caller&)>& chosen, const absl::Status& why);
  void EndWait(Wait& wait, const Outcome& outcome);
  void Forget(JobId id);
  // Adds a flight to the counts of queued jobs, or with -1 takes it out.
  void Count(const Flight& flight, int sign);

  const size_t max_queued_;
  uint64_t serial_ = 0;
  size_t queued_ = 0;
  size_t queued_live_ = 0;
  size_t held_ = 0;

  std::unordered_map<JobId, Flight> flights_;
  std::unordered_map<Digest, JobId, DigestHash> joinable_;
  std::map<Place, JobId> queue_;
  std::set<Place> held_places_;
  std::multimap<uint64_t, Wait*> waits_by_call_;
  // Both by Caller::background.
  std::array<uint64_t, 2> round_{};
  std::array<std::unordered_map<std::string, Turns>, 2> turns_;
  std::unordered_map<Digest, Record, DigestHash> records_;
};

}  // namespace kcd
