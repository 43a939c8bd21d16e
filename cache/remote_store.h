#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <unordered_set>

#include "cache/breaker.h"
#include "cache/redis_link.h"
#include "cache/remote_settings.h"
#include "cache/store.h"

namespace kcd {

// Entries (cache/remote_entry.h) that many hosts share through Redis:
//
//   PREFIXv1:entry:KEY   the entry
//   PREFIXv1:lease:KEY   who is making it. It expires unless that host keeps renewing it.
//
// A host reads whose a lease is before it renews or removes it, since its own may have expired and
// passed to another. That can still happen between the two commands, and then costs one compile:
// hosts that both make an entry make the same one. So the server needs no scripts or transactions.
//
// Any thread may call it. A server that fails looks like an empty one that grants every lease.
class RemoteStore final : public Store {
 public:
  // Whether a sound entry holds what its reader can use.
  using Check = bool (*)(const std::string& value);
  // Called with a problem that has begun, and with OK once all that it was told of are over.
  using OnHealthChange = std::function<void(const absl::Status&)>;

  struct Answer {
    // Null unless the entry is there.
    Blob value;
    // Another host that is making it, or empty.
    std::string holder;
    // The server did not say.
    bool unknown = false;
  };
  // Called once, on the store's thread, unless the store is destroyed first. It must not block.
  using Done = std::function<void(Answer)>;

  struct Counts {
    // These two leave out Get.
    uint64_t hits = 0;
    uint64_t misses = 0;

    uint64_t rejected = 0;
    uint64_t waits = 0;
    uint64_t errors = 0;
    uint64_t writes = 0;
    uint64_t dropped_writes = 0;
    uint64_t pending_writes = 0;
    std::string problem;
  };

  // Entries that wait to be written. More are dropped.
  static constexpr uint64_t kMaxPendingBytes = uint64_t{64} << 20;
  // A caller who keeps to this many fetches at once leaves claims and renewals no queue to stand
  // in.
  static constexpr size_t kMostFetches = 64;

  RemoteStore(RemoteSettings settings, OnHealthChange on_health_change);
  // Gives up its leases, and waits a moment for what is yet to be written.
  ~RemoteStore() override;

  // None of these waits for the server, and each answers within the settings' timeout of its turn.
  void Fetch(const Digest& key, Check check, Done done);
  // An answer with neither value nor holder tells the caller to make the entry, and then to Publish
  // it or to Release the key.
  void Claim(const Digest& key, Check check, Done done);
  // Answers with the holder alone.
  void FindHolder(const Digest& key, Done done);
  void Publish(const Digest& key, const Blob& value);
  void Release(const Digest& key);

  // These two wait for the server, unless the breaker is open. What is Put does not expire, and is
  // tried once: later it might replace a newer value. For the same reason, a key whose last Get
  // failed cannot be Put.
  Blob Get(const Digest& key) override;
  void Put(const Digest& key, const Blob& value) override;
  StoreStats Stats() const override;

  // False while the breaker is open.
  bool available() const { return available_; }
  // Of recent exchanges.
  std::chrono::nanoseconds latency() const { return latency_; }
  Counts counts() const;

 private:
  using Clock = Breaker::Clock;
  using Replies = std::vector<RedisReply>;
  // The worst first.
  enum Trouble { kReading, kWriting, kEntries, kTroubles };

  struct Write {
    Digest key{};
    std::string entry;
    std::chrono::nanoseconds ttl{};
    int attempts = 0;
    // Set by Put.
    std::function<void(const absl::Status&)> done;
  };
  struct Problem {
    std::string text;
    // It was passed on, and its end was not.
    bool told = false;
    Clock::time_point quiet_until;
  };

  std::string Name(std::string_view kind, const Digest& key) const;
  // `then` gets no replies if the server failed, or was not asked.
  void Ask(const std::vector<RedisLink::Command>& commands, std::function<void(Replies)> then);
  void Fail(Clock::time_point began, const absl::Status& why);
  void ProbeLater();
  void Probe();
  Blob Verify(const Digest& key, const RedisReply& reply, Check check);
  std::string OtherHolder(const RedisReply& reply) const;

  absl::Status Enqueue(Write write, const Blob& value);
  void WriteUnsent();
  void Settle(const Write& write, const absl::Status& status);
  void OnWritten(const std::shared_ptr<Write>& write, const absl::StatusOr<Replies>& replies);
  bool IsOwnLease(const RedisReply& reply) const;
  void DropLease(const Digest& key);
  void RenewLease(const Digest& key);
  void Tick();

  void Count(uint64_t Counts::* count);
  void Note(Trouble trouble, const absl::Status& status);

  const RemoteSettings settings_;
  const OnHealthChange on_health_change_;
  // What this store writes in its leases.
  const std::string self_;
  std::atomic<bool> available_ = true;
  std::atomic<std::chrono::nanoseconds> latency_{};

  mutable std::mutex mutex_;
  std::condition_variable written_;
  Counts counts_;
  uint64_t pending_bytes_ = 0;
  std::array<Problem, kTroubles> problems_;
  std::string put_problem_;
  std::unordered_set<Digest, DigestHash> unread_;

  // The rest is the thread's.
  RedisThread thread_;
  // Entries go out on a connection of their own, so that a large one holds up no look-up.
  RedisLink reader_;
  RedisLink writer_;
  Breaker breaker_;
  std::minstd_rand random_{std::random_device()()};
  // Those for entries that are being claimed or made, and those that a write will remove.
  std::unordered_set<Digest, DigestHash> leases_;
  std::unordered_set<Digest, DigestHash> ending_leases_;
  std::deque<std::shared_ptr<Write>> unsent_;
};

}  // namespace kcd
