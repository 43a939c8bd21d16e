// `cache list`, `cache verify` and `cache prune`.

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "base/units.h"
#include "client/cli/commands.h"
#include "client/cli/support/output.h"

namespace kcd::cli {
namespace {

std::string Amount(uint64_t entries, uint64_t bytes) {
  return fmt::format("{} {} ({})", entries, entries == 1 ? "entry" : "entries", FormatBytes(bytes));
}

void Print(const v1::ListCacheResponse& list) {
  constexpr std::string_view kRow = "{:<12}  {:>8}  {:>8}  {}\n";
  if (!list.entries().empty()) fmt::print(kRow, "KEY", "SIZE", "UNUSED", "KERNELS");
  for (const v1::CacheEntry& entry : list.entries()) {
    fmt::print(kRow, Printable(entry.key().substr(0, 12)), FormatBytes(entry.bytes()),
               FormatSeconds(entry.unused_seconds()),
               Printable(absl::StrJoin(entry.kernels(), " ")));
  }
  fmt::print("{} in all\n", Amount(list.total_entries(), list.total_bytes()));
}

void Print(const v1::VerifyCacheResponse& found) {
  fmt::print("{} sound, {} damaged, {} removed\n", found.sound(), found.damaged(), found.removed());
}

void Print(const v1::PruneCacheResponse& pruned) {
  fmt::print("removed {}, kept {}\n", Amount(pruned.removed_entries(), pruned.removed_bytes()),
             Amount(pruned.kept_entries(), pruned.kept_bytes()));
}

template <class Response>
absl::Status Show(const absl::StatusOr<Response>& response, bool json) {
  KCD_RETURN_IF_ERROR(response.status());
  if (json) {
    fmt::print("{}\n", JsonLine({}, &*response));
  } else {
    Print(*response);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::PruneCacheRequest> ReadLimits(const CacheOptions& options) {
  v1::PruneCacheRequest request;
  if (!options.max_size.empty()) {
    const absl::StatusOr<uint64_t> bytes = ParseSize(options.max_size);
    KCD_RETURN_IF_ERROR(At("--max-size", bytes.status()));
    request.set_max_bytes(*bytes);
  }
  if (!options.unused_for.empty()) {
    const absl::StatusOr<std::chrono::nanoseconds> age = ParseDuration(options.unused_for);
    KCD_RETURN_IF_ERROR(At("--unused-for", age.status()));
    request.set_max_unused_seconds(std::chrono::ceil<std::chrono::seconds>(*age).count());
  }
  return request;
}

}  // namespace

absl::Status Cache(const client::Connection& connection, const CacheOptions& options) {
  KCD_ASSIGN_OR_RETURN(const v1::PruneCacheRequest limits, ReadLimits(options));
  KCD_ASSIGN_OR_RETURN(const auto channel, connection.Reach());
  if (options.action == "list") {
    v1::ListCacheRequest request;
    request.set_limit(options.limit);
    return Show(channel->ListCache(request), options.json);
  }
  if (options.action == "prune") return Show(channel->PruneCache(limits), options.json);
  const auto found = channel->VerifyCache();
  KCD_RETURN_IF_ERROR(Show(found, options.json));
  if (found->damaged() == 0) return absl::OkStatus();
  return DataLoss("a damaged entry is never served; if more appear, check the disk");
}

}  // namespace kcd::cli
