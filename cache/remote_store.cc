#include "cache/remote_store.h"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <utility>

#include "base/text.h"
#include "cache/remote_entry.h"

namespace kcd {
namespace {

using Kind = RedisReply::Kind;
using std::chrono::nanoseconds;

// For what no compile waits for: connecting, and writing.
constexpr std::chrono::seconds kPatience{5};
constexpr std::chrono::seconds kFlushLimit{2};
constexpr int kWriteAttempts = 3;
constexpr size_t kReadWindow = 8 * RemoteStore::kMostFetches;
constexpr size_t kWriteWindow = 32;
// A problem that comes and goes is passed on only this often.
constexpr std::chrono::minutes kQuietPeriod{1};
// A reply's framing, beside the entry.
constexpr size_t kMaxReplyBytes = kMaxRemoteEntryBytes + 64;

std::string NewIdentity() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("{} {} {:08x}", host.data(), getpid(), std::random_device()());
}

std::string Milliseconds(nanoseconds time) {
  return std::to_string(std::chrono::ceil<std::chrono::milliseconds>(time).count());
}

// A key of another type is a damaged entry, and no failure of the server's.
absl::Status Refusal(const RedisReply& reply) {
  if (reply.kind != Kind::kError || reply.text.starts_with("WRONGTYPE")) return absl::OkStatus();
  const bool cluster = reply.text.starts_with("MOVED") || reply.text.starts_with("ASK");
  return absl::UnavailableError(
      fmt::format("it answers: {}{}", Printable(reply.text.substr(0, 200)),
                  cluster ? "; name a single server, or a proxy for the cluster" : ""));
}

absl::Status Unreachable() {
  return absl::UnavailableError("the remote cache does not answer; see `kcdctl status`");
}

// An exchange is judged by its last command.
absl::Status Verdict(const absl::StatusOr<std::vector<RedisReply>>& replies) {
  return replies.ok() ? Refusal(replies->back()) : replies.status();
}

}  // namespace

RemoteStore::RemoteStore(RemoteSettings settings, OnHealthChange on_health_change)
    : settings_(std::move(settings)),
      on_health_change_(std::move(on_health_change)),
      self_(NewIdentity()),
      thread_(settings_.address),
      reader_(thread_, kReadWindow, kMaxReplyBytes),
      writer_(thread_, kWriteWindow, kMaxReplyBytes) {
  thread_.Post([this] {
    // So that the first look-up finds a connection, and a wrong setting shows at the start.
    reader_.Send({{"GET", Name("entry", {})}}, kPatience,
                 [this, began = Clock::now()](const auto& replies) {
                   if (const absl::Status status = Verdict(replies); !status.ok()) {
                     Fail(began, status);
                   }
                 });
    Tick();
  });
}

RemoteStore::~RemoteStore() {
  const Clock::time_point limit = Clock::now() + kFlushLimit;
  std::promise<void> released;
  thread_.Post([&] {
    WriteUnsent();
    if (leases_.empty() || breaker_.open()) {
      released.set_value();
      return;
    }
    while (!leases_.empty()) DropLease(Digest(*leases_.begin()));
    // Removing a lease takes two exchanges, and these end after them.
    Ask({{"GET", Name("entry", {})}}, [&](const Replies&) {
      Ask({{"GET", Name("entry", {})}}, [&](const Replies&) { released.set_value(); });
    });
  });
  released.get_future().wait_until(limit);
  {
    std::unique_lock lock(mutex_);
    written_.wait_until(lock, limit, [this] { return counts_.pending_writes == 0 || !available_; });
  }
  thread_.Stop();
}

void RemoteStore::Fetch(const Digest& key, Check check, Done done) {
  thread_.Post([=, this, done = std::move(done)] {
    Ask({{"GET", Name("entry", key)}}, [=, this](const Replies& replies) {
      if (check && !replies.empty() && replies[0].kind == Kind::kNil) Count(&Counts::misses);
      done(replies.empty() ? Answer{.unknown = true} : Answer{Verify(key, replies[0], check)});
    });
  });
}

// A holder writes the entry and then removes its lease, and this reads them the other way round. So
// whoever finds the lease gone finds the entry, if there is one.
void RemoteStore::Claim(const Digest& key, Check check, Done done) {
  thread_.Post([=, this, done = std::move(done)] {
    const std::string lease = Name("lease", key);
    const std::string entry = Name("entry", key);
    const std::string time = Milliseconds(settings_.lease);
    std::vector<RedisLink::Command> commands = {{"GET", lease}, {"GET", entry}};
    if (!settings_.read_only) {
      commands.insert(commands.begin(), {"SET", lease, self_, "NX", "PX", time});
      leases_.insert(key);
    }
    Ask(commands, [=, this](const Replies& replies) {
      Answer answer;
      if (!replies.empty()) {
        answer = {Verify(key, replies.back(), check), OtherHolder(replies[replies.size() - 2])};
      }
      // With no reply, the lease may have been granted all the same.
      if (!answer.holder.empty()) leases_.erase(key);
      if (answer.value) {
        DropLease(key);
      } else if (!answer.holder.empty()) {
        Count(&Counts::waits);
      }
      done(std::move(answer));
    });
  });
}

void RemoteStore::FindHolder(const Digest& key, Done done) {
  thread_.Post([=, this, done = std::move(done)] {
    Ask({{"GET", Name("lease", key)}}, [=, this](const Replies& replies) {
      done({.holder = replies.empty() ? "" : OtherHolder(replies[0])});
    });
  });
}

void RemoteStore::Publish(const Digest& key, const Blob& value) {
  if (!Enqueue({.key = key, .ttl = settings_.ttl}, value).ok()) Release(key);
}

void RemoteStore::Release(const Digest& key) {
  thread_.Post([this, key] { DropLease(key); });
}

Blob RemoteStore::Get(const Digest& key) {
  const auto fetched = std::make_shared<std::promise<Answer>>();
  std::future<Answer> future = fetched->get_future();
  Fetch(key, nullptr, [fetched](Answer answer) { fetched->set_value(std::move(answer)); });
  Answer answer = future.get();
  const std::scoped_lock lock(mutex_);
  if (answer.unknown) {
    unread_.insert(key);
  } else {
    unread_.erase(key);
  }
  return std::move(answer.value);
}

void RemoteStore::Put(const Digest& key, const Blob& value) {
  const auto attempted = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> result = attempted->get_future();
  const auto done = [attempted](const absl::Status& end) { attempted->set_value(end); };
  std::unique_lock lock(mutex_);
  const bool unread = unread_.contains(key);
  lock.unlock();
  absl::Status status = unread ? Unreachable() : Enqueue({.key = key, .done = done}, value);
  if (status.ok()) status = result.get();
  lock.lock();
  put_problem_ = Message(status);
}

StoreStats RemoteStore::Stats() const {
  const std::scoped_lock lock(mutex_);
  return {.hits = counts_.hits, .problem = put_problem_};
}

RemoteStore::Counts RemoteStore::counts() const {
  const std::scoped_lock lock(mutex_);
  Counts counts = counts_;
  for (const Problem& problem : problems_) {
    if (counts.problem.empty()) counts.problem = problem.text;
  }
  return counts;
}

std::string RemoteStore::Name(std::string_view kind, const Digest& key) const {
  return fmt::format("{}v1:{}:{}", settings_.prefix, kind, Hex(key));
}

void RemoteStore::Ask(const std::vector<RedisLink::Command>& commands,
                      std::function<void(Replies)> then) {
  if (breaker_.open()) {
    then({});
    return;
  }
  reader_.Send(
      commands, settings_.timeout,
      [this, began = Clock::now(), then = std::move(then)](absl::StatusOr<Replies> replies) {
        if (const absl::Status status = Verdict(replies); !status.ok()) {
          Fail(began, status);
          then({});
          return;
        }
        latency_ = (3 * latency_.load() + (Clock::now() - began)) / 4;
        breaker_.Succeed();
        Note(kReading, absl::OkStatus());
        then(*std::move(replies));
      });
}

void RemoteStore::Fail(Clock::time_point began, const absl::Status& why) {
  Count(&Counts::errors);
  Note(kReading, why);
  if (!breaker_.Fail(began, Clock::now())) return;
  {
    const std::scoped_lock lock(mutex_);
    available_ = false;
  }
  written_.notify_all();
  reader_.Reset(why);
  ProbeLater();
}

// At a time of its own, so that a fleet does not return all at once.
void RemoteStore::ProbeLater() {
  const double share = std::uniform_real_distribution(0.5, 1.0)(random_);
  thread_.After(std::chrono::duration_cast<nanoseconds>(breaker_.NextPause() * share),
                [this] { Probe(); });
}

// The first exchange has the time to connect, and the second must be as quick as a caller's.
void RemoteStore::Probe() {
  const auto judge = [this](const absl::StatusOr<Replies>& replies) {
    const absl::Status status = Verdict(replies);
    if (status.ok()) return true;
    Fail(Clock::now(), status);
    reader_.Reset(status);
    ProbeLater();
    return false;
  };
  const std::string name = Name("entry", {});
  reader_.Send({{"GET", name}}, kPatience, [=, this](const auto& first) {
    if (!judge(first)) return;
    reader_.Send({{"GET", name}}, settings_.timeout, [=, this](const auto& second) {
      if (!judge(second)) return;
      breaker_.Close();
      Note(kReading, absl::OkStatus());
      available_ = true;
      WriteUnsent();
    });
  });
}

Blob RemoteStore::Verify(const Digest& key, const RedisReply& reply, Check check) {
  if (reply.kind == Kind::kNil) return nullptr;
  absl::StatusOr<std::string> value = DecodeRemoteEntry(key, reply.text, settings_.secrets);
  if (value.ok() && check && !check(*value)) value = DataLoss("it holds something else");
  if (value.ok()) {
    if (check) Count(&Counts::hits);
    Note(kEntries, absl::OkStatus());
    return MakeBlob(*std::move(value));
  }
  Count(&Counts::rejected);
  Note(kEntries, At(fmt::format("{} was rejected", Name("entry", key)), value.status()));
  return nullptr;
}

std::string RemoteStore::OtherHolder(const RedisReply& reply) const {
  return reply.kind == Kind::kText && reply.text != self_ ? reply.text : "";
}

// It compresses and signs on the caller's thread.
absl::Status RemoteStore::Enqueue(Write write, const Blob& value) {
  if (settings_.read_only) return FailedPrecondition("the remote cache is read-only");
  absl::StatusOr<std::string> entry = EncodeRemoteEntry(write.key, *value, settings_.secrets);
  {
    const std::scoped_lock lock(mutex_);
    if (entry.ok() && pending_bytes_ + entry->size() > kMaxPendingBytes) {
      entry = absl::ResourceExhaustedError("too much is waiting to be written to the remote cache");
    }
    ++(entry.ok() ? counts_.pending_writes : counts_.dropped_writes);
    KCD_RETURN_IF_ERROR(entry.status());
    pending_bytes_ += entry->size();
  }
  write.entry = *std::move(entry);
  thread_.Post([this, queued = std::make_shared<Write>(std::move(write))] {
    ending_leases_.insert(leases_.extract(queued->key));
    if (breaker_.open() && queued->done) {
      Settle(*queued, Unreachable());
      return;
    }
    unsent_.push_back(queued);
    WriteUnsent();
  });
  return absl::OkStatus();
}

void RemoteStore::WriteUnsent() {
  if (breaker_.open()) return;
  for (const std::shared_ptr<Write>& write : std::exchange(unsent_, {})) {
    const std::string entry = Name("entry", write->key);
    const std::string time = Milliseconds(write->ttl);
    RedisLink::Command set = {"SET", entry, write->entry};
    if (write->ttl > nanoseconds::zero()) set.insert(set.end(), {"PX", time});
    const std::string lease = Name("lease", write->key);
    const nanoseconds limit = kPatience + 2 * settings_.timeout;
    writer_.Send({set, {"GET", lease}}, limit, [=, this](const absl::StatusOr<Replies>& replies) {
      if (replies.ok() && IsOwnLease(replies->back())) {
        writer_.Send({{"DEL", lease}}, limit,
                     [=, this](const auto&) { OnWritten(write, replies); });
      } else {
        OnWritten(write, replies);
      }
    });
  }
}

void RemoteStore::Settle(const Write& write, const absl::Status& status) {
  {
    const std::scoped_lock lock(mutex_);
    ++(status.ok() ? counts_.writes : counts_.dropped_writes);
    --counts_.pending_writes;
    pending_bytes_ -= write.entry.size();
  }
  written_.notify_all();
  if (write.done) write.done(status);
}

// A server that is full still serves reads, so a write's failure leaves the breaker alone.
void RemoteStore::OnWritten(const std::shared_ptr<Write>& write,
                            const absl::StatusOr<Replies>& replies) {
  ending_leases_.erase(write->key);
  const absl::Status status =
      At("cannot write", replies.ok() ? Refusal(replies->front()) : replies.status());
  Note(kWriting, status);
  if (status.ok()) {
    // What was rejected is made again, so this may have replaced it.
    Note(kEntries, status);
  } else {
    Count(&Counts::errors);
  }
  if (!replies.ok() && !write->done && ++write->attempts < kWriteAttempts) {
    unsent_.push_back(write);
  } else {
    Settle(*write, status);
  }
  if (absl::IsDeadlineExceeded(replies.status())) writer_.Reset(replies.status());
}

bool RemoteStore::IsOwnLease(const RedisReply& reply) const {
  return reply.kind == Kind::kText && reply.text == self_;
}

// This and a renewal end with a read, which a server that refuses writes still answers.
void RemoteStore::DropLease(const Digest& key) {
  if (leases_.erase(key) == 0) return;
  const std::string lease = Name("lease", key);
  Ask({{"GET", lease}}, [=, this](const Replies& replies) {
    // The key may have been claimed again meanwhile.
    if (replies.empty() || !IsOwnLease(replies[0]) || leases_.contains(key)) return;
    Ask({{"DEL", lease}, {"GET", lease}}, [](const Replies&) {});
  });
}

void RemoteStore::RenewLease(const Digest& key) {
  const std::string lease = Name("lease", key);
  Ask({{"GET", lease}}, [=, this](const Replies& replies) {
    if (replies.empty() || !IsOwnLease(replies[0])) return;
    const std::string time = Milliseconds(settings_.lease);
    Ask({{"PEXPIRE", lease, time}, {"GET", lease}}, [](const Replies&) {});
  });
}

void RemoteStore::Tick() {
  for (const auto* keys : {&leases_, &ending_leases_}) {
    for (const Digest& key : *keys) RenewLease(key);
  }
  WriteUnsent();
  thread_.After(std::min<nanoseconds>(settings_.lease / 3, std::chrono::seconds(2)),
                [this] { Tick(); });
}

void RemoteStore::Count(uint64_t Counts::* count) {
  const std::scoped_lock lock(mutex_);
  ++(counts_.*count);
}

void RemoteStore::Note(Trouble trouble, const absl::Status& status) {
  std::unique_lock lock(mutex_);
  Problem& problem = problems_[trouble];
  problem.text = Message(status);
  if (problem.told == !status.ok()) return;
  if (!status.ok()) {
    if (Clock::now() < problem.quiet_until) return;
    problem.quiet_until = Clock::now() + kQuietPeriod;
  }
  problem.told = !status.ok();
  if (status.ok() && std::ranges::any_of(problems_, &Problem::told)) return;
  lock.unlock();
  on_health_change_(status);
}

}  // namespace kcd
