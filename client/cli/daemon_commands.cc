// `status` and `stop`.

#include <map>
#include <thread>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/support/output.h"

namespace kcd::cli {
namespace {

void Row(std::string_view label, std::string_view text) {
  fmt::print("{:<13} {}\n", Printable(label), Printable(text));
}

std::string Describe(const v1::CacheStatus& cache) {
  return fmt::format("{} entries, {} of {}, {} hits{}", cache.entries(), FormatBytes(cache.bytes()),
                     FormatBytes(cache.capacity_bytes()), cache.hits(),
                     cache.problem().empty() ? "" : "; cannot store: " + cache.problem());
}

std::string Describe(const v1::RemoteCacheStatus& remote) {
  return fmt::format("{}{}{}{}; {} hits, {} misses, {} rejected, {} written{}", remote.address(),
                     remote.signing() ? ", signed" : "", remote.read_only() ? ", read-only" : "",
                     remote.available() ? "" : ", not in use", remote.hits(), remote.misses(),
                     remote.rejected(), remote.writes(),
                     remote.problem().empty() ? "" : "; " + remote.problem());
}

std::string DescribeWorkers(const v1::GetStatusResponse& status) {
  std::map<std::string, int> states;
  for (const v1::WorkerStatus& worker : status.workers()) ++states[worker.state()];
  std::string text;
  for (const auto& [state, count] : states) text += fmt::format("{} {}, ", count, state);
  return text + fmt::format("{} lost", status.workers_lost());
}

}  // namespace

absl::Status ShowStatus(const client::Connection& connection, bool json) {
  KCD_ASSIGN_OR_RETURN(const auto channel, connection.Running(/*prefer_own=*/false));
  KCD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, channel->GetStatus({}));
  if (json) {
    fmt::print("{}\n", JsonLine({{"address", channel->address()}}, &status));
    return absl::OkStatus();
  }
  Row("daemon", fmt::format("kcd {}, pid {}, up {:.0f} s", status.kcd_version(), status.pid(),
                            status.uptime_seconds()));
  Row("address", channel->address());
  Row("compiler", fmt::format("{} {}", status.compiler().name(), status.compiler().version()));
  if (status.has_assembler())
    Row("assembler", fmt::format("{} {}", status.assembler().name(), status.assembler().version()));
  Row("targets", absl::StrJoin(status.targets(), " "));
  Row("requests", fmt::format("{}, with {} compiles and {} queued", status.requests(),
                              status.compiles(), status.queued()));
  Row("workers", DescribeWorkers(status));
  Row("sandbox", status.sandbox());
  Row("memory cache", Describe(status.memory_cache()));
  Row("disk cache", Describe(status.disk_cache()));
  if (status.has_remote_cache()) Row("remote cache", Describe(status.remote_cache()));
  if (const v1::PrefetchStatus& prefetch = status.prefetch(); prefetch.total() > 0) {
    Row("prefetch", fmt::format("{} of {} done, {} failed", prefetch.done(), prefetch.total(),
                                prefetch.failed()));
  }
  for (const v1::Finding& finding : status.findings()) Row(finding.part(), finding.text());
  return absl::OkStatus();
}

absl::Status Stop(const client::Connection& connection) {
  KCD_ASSIGN_OR_RETURN(const auto channel, connection.Running(/*prefer_own=*/true));
  KCD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, channel->GetStatus({}));
  // The daemon may be gone before its answer is.
  if (absl::Status stop = channel->Stop({}); !stop.ok() && !absl::IsUnavailable(stop)) return stop;

  // Whatever runs next must not reach this daemon. Another may already have taken its place.
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (std::chrono::steady_clock::now() < limit) {
    const auto again = client::Channel::Connect(channel->address(), {}, connection.options().tls);
    const auto now = again.ok() ? (*again)->GetStatus({}) : again.status();
    if (!now.ok() || now->pid() != status.pid()) {
      fmt::print("stopped the daemon with pid {}\n", status.pid());
      return absl::OkStatus();
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return absl::DeadlineExceededError(
      fmt::format("the daemon still takes calls; send SIGTERM to pid {}", status.pid()));
}

}  // namespace kcd::cli
