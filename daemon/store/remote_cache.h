// How a daemon shares compiles with other hosts.
//
// A module that is neither in memory nor on disk is fetched, and a hit is kept on disk. Otherwise
// it queues, and when a worker is free the daemon asks for its lease. With the lease it compiles,
// answers, and writes the entry in the background. If another host has the lease, the worker takes
// the next job, so hosts that miss together divide the work. The daemon polls at a third of the
// time that it has waited, from 20 ms to 1 s. It compiles the module itself once two holders in
// turn have left no entry, or one has taken longer than --compile-timeout.
//
// Two failures in a row open a circuit breaker, and then no call waits for the server. The daemon
// probes after 0.5 s and then ever more rarely, up to 30 s. When the server is back, the daemon
// writes up to 64 MiB that it has compiled meanwhile. What it took from the server is served only
// under the same signing keys, or with none, for the same URL and prefix.

#pragma once

#include <functional>
#include <list>
#include <optional>
#include <random>

#include "cache/remote_store.h"
#include "daemon/runtime/clock.h"
#include "daemon/runtime/event_loop.h"
#include "daemon/settings/settings.h"
#include "kcd/v1/service.pb.h"

namespace kcd {

// The remote cache as the daemon uses it: for modules, with answers on the loop. For the loop's
// thread, but where it says otherwise. Without --remote-cache it is never available.
class RemoteCache {
 public:
  using Answer = RemoteStore::Answer;

  RemoteCache(EventLoop& loop, const Settings& settings);

  // For any thread. Null if there is none.
  RemoteStore* store() { return store_ ? &*store_ : nullptr; }
  bool available() const { return store_ && store_->available(); }

  // These need a store, and are as its own.
  void Fetch(const Digest& key, RemoteStore::Done done);
  void Claim(const Digest& key, RemoteStore::Done done);

  // Runs `done` once `holder` has no lease on the key, `wanted` says no, or the wait is too long
  // for a compile.
  void AwaitRelease(const Digest& key, std::string holder, std::function<bool()> wanted,
                    std::function<void(bool too_long)> done);

  // How many jobs to claim beyond the idle workers, so that those do not wait for a distant server.
  // None for a near one: a job that is claimed can be neither overtaken nor done by another host.
  size_t ClaimsAhead() const;

  void Describe(v1::GetStatusResponse& status) const;

 private:
  struct Watch;

  RemoteStore::Done OnLoop(RemoteStore::Done done) const;
  void Poll(const std::shared_ptr<Watch>& watch);

  EventLoop& loop_;
  const Settings& settings_;
  std::minstd_rand random_{std::random_device()()};
  std::list<Timer> pauses_;
  std::optional<RemoteStore> store_;
};

// Whether modules for such a target may come from the remote cache, and go there. A host module is
// native code, so there must be a reason to trust whoever wrote it.
bool SharesModules(const Settings& settings, const Target& target);

}  // namespace kcd
