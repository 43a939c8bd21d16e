#include "daemon/store/remote_cache.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/text.h"
#include "daemon/runtime/log.h"

namespace kcd {
namespace {

using std::chrono_literals::operator""ms;

// A wait is polled at a third of its length so far, within these bounds.
constexpr Clock::duration kShortestPoll = 20ms;
constexpr Clock::duration kLongestPoll = 1000ms;
// About the quickest compile.
constexpr auto kLatencyPerClaim = 25ms;
constexpr int64_t kMostClaimsPerWorker = 4;

// What passes is stored on disk, where one that did not parse would fail every call for it.
bool IsModule(const std::string& value) {
  v1::Module module;
  return module.ParseFromString(value) && !module.image().empty();
}

bool NetworkIsForbidden() {
  return !UniqueFd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) && errno == EAFNOSUPPORT;
}

}  // namespace

struct RemoteCache::Watch {
  Digest key;
  std::string holder;
  std::function<bool()> wanted;
  std::function<void(bool)> done;
  Clock::time_point since = Clock::now();
};

RemoteCache::RemoteCache(EventLoop& loop, const Settings& settings)
    : loop_(loop), settings_(settings) {
  if (settings.remote.address.host.empty()) return;
  if (NetworkIsForbidden()) {
    LogWarning(
        "this process may not use the network, which the remote cache needs; under systemd, "
        "allow it as /usr/share/doc/kcd/daemon.md says");
  }
  store_.emplace(
      settings.remote, [url = settings.remote.address.Url()](const absl::Status& status) {
        if (status.ok()) {
          LogInfo("the remote cache at {} works again", url);
        } else {
          LogWarning("the remote cache at {} has a problem, so more is compiled here: {}", url,
                     Message(status));
        }
      });
}

void RemoteCache::Fetch(const Digest& key, RemoteStore::Done done) {
  store_->Fetch(key, IsModule, OnLoop(std::move(done)));
}

void RemoteCache::Claim(const Digest& key, RemoteStore::Done done) {
  store_->Claim(key, IsModule, OnLoop(std::move(done)));
}

void RemoteCache::AwaitRelease(const Digest& key, std::string holder, std::function<bool()> wanted,
                               std::function<void(bool)> done) {
  Poll(std::make_shared<Watch>(key, std::move(holder), std::move(wanted), std::move(done)));
}

// At times of its own, so that hosts that began to wait together do not ask together.
void RemoteCache::Poll(const std::shared_ptr<Watch>& watch) {
  const Clock::duration pause =
      std::clamp((Clock::now() - watch->since) / 3, kShortestPoll, kLongestPoll);
  const double share = std::uniform_real_distribution(0.75, 1.25)(random_);
  const auto judge = [this, watch](const Answer& answer) {
    const bool too_long = Clock::now() - watch->since >= settings_.compile_timeout;
    if (answer.holder == watch->holder && watch->wanted() && !too_long) {
      Poll(watch);
    } else {
      watch->done(too_long);
    }
  };
  const auto timer = pauses_.emplace(pauses_.end(), loop_);
  timer->Start(std::chrono::duration_cast<Clock::duration>(pause * share), [=, this] {
    pauses_.erase(timer);
    store_->FindHolder(watch->key, OnLoop(judge));
  });
}

size_t RemoteCache::ClaimsAhead() const {
  if (!available()) return 0;
  return settings_.workers * std::min(store_->latency() / kLatencyPerClaim, kMostClaimsPerWorker);
}

void RemoteCache::Describe(v1::GetStatusResponse& status) const {
  if (!store_) return;
  const RemoteStore::Counts counts = store_->counts();
  v1::RemoteCacheStatus& remote = *status.mutable_remote_cache();
  remote.set_address(settings_.remote.address.Url());
  remote.set_available(store_->available());
  remote.set_read_only(settings_.remote.read_only);
  remote.set_signing(!settings_.remote.secrets.empty());
  remote.set_problem(Printable(counts.problem));
  remote.set_hits(counts.hits);
  remote.set_misses(counts.misses);
  remote.set_rejected(counts.rejected);
  remote.set_waits(counts.waits);
  remote.set_errors(counts.errors);
  remote.set_writes(counts.writes);
  remote.set_dropped_writes(counts.dropped_writes);
  remote.set_pending_writes(counts.pending_writes);
}

RemoteStore::Done RemoteCache::OnLoop(RemoteStore::Done done) const {
  return [&loop = loop_, done = std::move(done)](Answer answer) {
    loop.Post([done, answer = std::move(answer)] { done(answer); });
  };
}

bool SharesModules(const Settings& settings, const Target& target) {
  return !settings.remote.address.host.empty() &&
         (!target.IsHost() || !settings.remote.secrets.empty() || settings.remote_trust_host_code);
}

}  // namespace kcd
