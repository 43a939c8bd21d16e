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
