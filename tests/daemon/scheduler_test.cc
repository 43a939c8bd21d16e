#include "daemon/schedule/scheduler.h"

#include <rapidcheck.h>

#include <map>
#include <string>
#include <vector>

#include "tests/support/test.h"

namespace kcd::test {
namespace {

using v1::CompileFailure;

CompileFailure FailureOf(CompileFailure::Kind kind) {
  CompileFailure failure;
  failure.set_kind(kind);
  failure.set_message("the reason");
  return failure;
}

// A job is known by its `target`, which the scheduler does not read.
struct Bench {
  explicit Bench(size_t max_queued = 100) : scheduler(max_queued) {}

  // Returns the call. A refusal is noted as its delivery.
  uint64_t Ask(const std::string& name, const std::string& client = "a", bool background = false,
               bool no_cache = false) {
    const uint64_t call = ++calls;
    const auto refusal = scheduler.Submit(
        {.key = Sha256Of(name), .target = name, .no_cache = no_cache}, {call, client, background},
        now, [this, call](Delivery delivery) { heard.emplace(call, std::move(delivery)); });
    if (refusal) heard.emplace(call, Delivery{*refusal});
    return call;
  }

  // The name of the job that ran, or "".
  std::string RunOne(const Outcome& outcome = MakeBlob("module")) {
    const auto next = scheduler.Next();
    if (!next) return "";
    scheduler.Finish(next->first, outcome, now);
    return next->second.target;
  }

  std::string RunAll() {
    std::string order;
    for (std::string name = RunOne(); !name.empty(); name = RunOne()) {
      order += (order.empty() ? "" : " ") + name;
    }
    return order;
  }

  const Delivery& Heard(uint64_t call) const {
    REQUIRE(heard.count(call) == 1);
    return heard.find(call)->second;
  }
  bool Served(uint64_t call) const { return std::holds_alternative<Blob>(Heard(call).outcome); }

  Scheduler scheduler;
  Clock::time_point now;
  uint64_t calls = 0;
  std::multimap<uint64_t, Delivery> heard;
};

TEST_CASE("Equal jobs run once, whether the first is queued or running") {
  Bench bench;
  const uint64_t first = bench.Ask("k");
  const uint64_t early = bench.Ask("k", "b");
  const auto running = bench.scheduler.Next();
  const uint64_t late = bench.Ask("k", "c");
  CHECK_FALSE(bench.scheduler.Next());
  bench.scheduler.Finish(running->first, MakeBlob("module"), bench.now);
  CHECK(bench.Heard(first).from == v1::SERVED_FROM_COMPILED);
  CHECK(bench.Heard(early).from == v1::SERVED_FROM_JOINED);
  CHECK(bench.Heard(late).from == v1::SERVED_FROM_JOINED);
}

TEST_CASE("A job that bypasses the cache neither joins nor is joined") {
  Bench bench;
  for (const bool no_cache : {true, false, true, false}) bench.Ask("k", "a", false, no_cache);
  CHECK(bench.RunAll() == "k k k");
}

TEST_CASE("Clients take turns, and one who comes late neither waits for a backlog nor catches up") {
  Bench bench;
  for (const char* name : {"a1", "a2", "a3", "a4", "a5"}) bench.Ask(name, "a");
  CHECK(bench.RunOne() == "a1");
  CHECK(bench.RunOne() == "a2");
  for (const char* name : {"b1", "b2", "b3"}) bench.Ask(name, "b");
  CHECK(bench.RunAll() == "a3 b1 a4 b2 a5 b3");
}

TEST_CASE("A live job goes before a queue that is full of background jobs") {
  Bench bench(10000);
  for (int i = 0; i < 10000; ++i) bench.Ask(std::to_string(i), "a", true);
  CHECK(absl::IsResourceExhausted(
      std::get<absl::Status>(bench.Heard(bench.Ask("more", "a", true)).outcome)));
  bench.Ask("live");
  CHECK(bench.RunOne() == "live");
}

TEST_CASE("A live caller lifts a background job for as long as it waits") {
  Bench bench;
  for (const char* name : {"x", "y", "z"}) bench.Ask(name, "prefetch", true);
  bench.Ask("z");
  bench.scheduler.Cancel(bench.Ask("y"), absl::CancelledError());
  CHECK(bench.RunAll() == "z x y");
}

TEST_CASE("A full queue refuses a new job, names its limit, and still lets a caller join") {
  Bench bench(2);
  bench.Ask("x");
  bench.Ask("y");
  CHECK_THAT(Failure(std::get<absl::Status>(bench.Heard(bench.Ask("z")).outcome),
                     absl::StatusCode::kResourceExhausted),
             Has("limit of 2 jobs"));
  const uint64_t joiner = bench.Ask("y", "b");
  CHECK(bench.RunAll() == "x y");
  CHECK(bench.Served(joiner));
}

TEST_CASE("Cancelling drops a queued job only if nobody else wants it") {
  Bench bench;
  const uint64_t alone = bench.Ask("x");
  const uint64_t leaver = bench.Ask("y");
  const uint64_t stayer = bench.Ask("y", "b");
  for (const uint64_t call : {alone, leaver}) bench.scheduler.Cancel(call, absl::CancelledError());
  CHECK(bench.RunAll() == "y");
  CHECK_FALSE(bench.Served(alone));
  CHECK_FALSE(bench.Served(leaver));
  CHECK(bench.Served(stayer));
}

TEST_CASE("A crash is retried first, and a second has the job refused for a while") {
  Bench bench;
  const uint64_t call = bench.Ask("bad");
  bench.Ask("good", "b");
  CHECK(bench.RunOne(FailureOf(CompileFailure::KIND_CRASHED)) == "bad");
  CHECK(bench.heard.empty());
  CHECK(bench.RunOne(FailureOf(CompileFailure::KIND_CRASHED)) == "bad");
  CHECK(std::get<CompileFailure>(bench.Heard(call).outcome).kind() == CompileFailure::KIND_CRASHED);

  bench.now += Scheduler::kRefusal - std::chrono::seconds(1);
  CHECK_THAT(std::get<CompileFailure>(bench.Heard(bench.Ask("bad")).outcome).message(),
             Has("refused for 1 s more: the reason"));
  CHECK(bench.RunAll() == "good");

  bench.now += std::chrono::seconds(1);
  const uint64_t later = bench.Ask("bad");
  CHECK(bench.RunAll() == "bad");
  CHECK(bench.Served(later));
}

TEST_CASE("One client that fills the queue leaves room for another's few jobs") {
  Bench bench(100);
  for (int i = 0; i < 100; ++i) bench.Ask(std::to_string(i));
  const uint64_t greedy = bench.Ask("more");
  const uint64_t modest = bench.Ask("x", "b");
  const uint64_t second = bench.Ask("y", "b");
  bench.RunAll();
  CHECK_FALSE(bench.Served(greedy));
  CHECK(bench.Served(modest));
  CHECK_FALSE(bench.Served(second));
}

TEST_CASE("A job that passes a limit is not retried, and twice has it refused") {
  const CompileFailure failure =
      FailureOf(GENERATE(CompileFailure::KIND_TIMED_OUT, CompileFailure::KIND_OUT_OF_MEMORY));
  Bench bench;
  for (const char* runs : {"k", "k", ""}) {
    const uint64_t call = bench.Ask("k");
    CHECK(bench.RunOne(failure) == runs);
    CHECK(std::get<CompileFailure>(bench.Heard(call).outcome).kind() == failure.kind());
  }
}

TEST_CASE("Neither a compiler's complaint nor a worker that never began counts against a job") {
  Bench bench;
  for (int i = 0; i < 3; ++i) {
    bench.Ask("k");
    bench.scheduler.Requeue(bench.scheduler.Next()->first);
    CHECK(bench.RunOne(FailureOf(CompileFailure::KIND_REJECTED)) == "k");
  }
}

TEST_CASE("A held job takes no worker, keeps its place, and can be joined, supplied or dropped") {
  Bench bench(3);
  const auto hold = [&](const char* name) {
    const Scheduler::JobId id = *bench.scheduler.Find(Sha256Of(name));
    bench.scheduler.Hold(id);
    return id;
  };
  const uint64_t first = bench.Ask("x");
  const uint64_t leaves = bench.Ask("y");
  bench.Ask("z");
  const auto x = hold("x"), y = hold("y"), z = hold("z");
  const uint64_t joins = bench.Ask("x", "b");
  CHECK(bench.RunAll().empty());
  CHECK(bench.scheduler.queued() == 0);
  CHECK_FALSE(bench.Served(bench.Ask("one too many")));

  bench.scheduler.Supply(x, MakeBlob("module"), v1::SERVED_FROM_REMOTE);
  for (const uint64_t call : {first, joins})
    CHECK(bench.Heard(call).from == v1::SERVED_FROM_REMOTE);
  bench.scheduler.Cancel(leaves, absl::CancelledError());
  CHECK_FALSE(bench.scheduler.Has(y));
  bench.Ask("later");
  bench.scheduler.Resume(z, bench.scheduler.Look(z).job);
  CHECK(bench.RunAll() == "z later");
}

TEST_CASE("A newcomer takes turns with jobs that were overtaken while they were held") {
  Bench bench;
  for (const char* name : {"1", "2", "3", "4"}) bench.Ask(name);
  const std::vector<Scheduler::JobId> held = bench.scheduler.Front(3);
  for (const Scheduler::JobId id : held) bench.scheduler.Hold(id);
  CHECK(bench.RunAll() == "4");
  for (const Scheduler::JobId id : held) bench.scheduler.Resume(id, bench.scheduler.Look(id).job);
  bench.Ask("new", "b");
  CHECK(bench.RunAll() == "1 2 new 3");
}

TEST_CASE("Whatever happens, each caller hears once and equal jobs never run together") {
  CHECK(rc::check([](const std::vector<std::tuple<uint8_t, uint8_t, uint8_t>>& steps) {
    Bench bench(4);
    std::map<Scheduler::JobId, std::string> running;
    std::map<uint64_t, std::string> asked;
    const auto end_one = [&](int how) {
      const auto job = running.extract(running.begin());
      if (how == 0) {
        bench.scheduler.Requeue(job.key());
      } else {
        bench.scheduler.Finish(
            job.key(),
            how == 1 ? Outcome(FailureOf(CompileFailure::KIND_CRASHED)) : MakeBlob(job.mapped()),
            bench.now);
      }
    };
    const auto start_one = [&] {
      const auto next = bench.scheduler.Next();
      if (!next) return false;
      for (const auto& [id, name] : running) RC_ASSERT(name != next->second.target);
      running[next->first] = next->second.target;
      return true;
    };

    for (const auto& [action, x, y] : steps) {
      if (action % 6 < 3) {
        const std::string name = std::to_string(x % 8);
        asked[bench.Ask(name, std::to_string(y % 3), y % 2 == 0)] = name;
      } else if (action % 6 == 3) {
        bench.scheduler.Cancel(x % (bench.calls + 1), absl::CancelledError());
      } else if (action % 6 == 4) {
        start_one();
      } else if (!running.empty()) {
        end_one(x % 4);
      }
      RC_ASSERT(bench.scheduler.queued() <= 8U);
    }
    while (start_one() || !running.empty()) end_one(2);

    RC_ASSERT(bench.scheduler.queued() == 0U);
    for (const auto& [call, name] : asked) {
      RC_ASSERT(bench.heard.count(call) == 1U);
      const Blob* module = std::get_if<Blob>(&bench.heard.find(call)->second.outcome);
      if (module) RC_ASSERT(**module == name);
    }
  }));
}

}  // namespace
}  // namespace kcd::test
