#include "daemon/store/cache_upkeep.h"

#include <algorithm>

#include "base/text.h"

namespace kcd {
namespace {

constexpr uint32_t kMostListed = 10'000;

uint64_t TotalBytes(const std::vector<DiskStore::Entry>& entries) {
  uint64_t bytes = 0;
  for (const DiskStore::Entry& entry : entries) bytes += entry.bytes;
  return bytes;
}

double UnusedSeconds(const DiskStore::Entry& entry) {
  const std::chrono::duration<double> unused = std::chrono::system_clock::now() - entry.last_use;
  return std::max(unused.count(), 0.0);
}

}  // namespace

v1::ListCacheResponse CacheUpkeep::List(const v1::ListCacheRequest& request) const {
  const std::vector<DiskStore::Entry> entries = disk_.modules.List();
  v1::ListCacheResponse response;
  response.set_total_entries(entries.size());
  response.set_total_bytes(TotalBytes(entries));
  const size_t count = std::min<size_t>(entries.size(), std::min(request.limit(), kMostListed));
  for (size_t i = 0; i < count; ++i) {
    const DiskStore::Entry& entry = entries[entries.size() - 1 - i];
    v1::CacheEntry& described = *response.add_entries();
    described.set_key(Hex(entry.key));
    described.set_bytes(entry.bytes);
    described.set_unused_seconds(UnusedSeconds(entry));
    v1::Module module;
    if (!module.ParseFromString(disk_.modules.Peek(entry.key).value_or(""))) continue;
    for (const v1::KernelResources& kernel : module.kernels())
      described.add_kernels(kernel.symbol());
  }
  return response;
}

v1::VerifyCacheResponse CacheUpkeep::Verify(const Abandoned& abandoned) {
  v1::VerifyCacheResponse response;
  for (const DiskStore::Entry& entry : disk_.modules.List()) {
    if (abandoned()) return response;
    const absl::Status status = disk_.modules.Peek(entry.key).status();
    if (status.ok()) {
      response.set_sound(response.sound() + 1);
    } else if (!absl::IsNotFound(status)) {
      response.set_damaged(response.damaged() + 1);
      response.set_removed(response.removed() + (disk_.modules.Remove(entry.key).ok() ? 1 : 0));
    }
  }
  disk_.quota.Sweep();
  return response;
}

absl::StatusOr<v1::PruneCacheResponse> CacheUpkeep::Prune(const v1::PruneCacheRequest& request,
                                                          const Abandoned& abandoned) {
  // A note is used after its modules, so one that is older than all that stay has none left.
  auto oldest_kept = std::chrono::system_clock::now();
  const std::vector<DiskStore::Entry> entries = disk_.modules.List();
  const uint64_t total = TotalBytes(entries);
  const bool all = request.has_max_bytes() && request.max_bytes() == 0;
  v1::PruneCacheResponse response;
  absl::Status failure;
  for (const DiskStore::Entry& entry : entries) {
    const bool too_large =
        request.has_max_bytes() && total - response.removed_bytes() > request.max_bytes();
    const bool too_old = request.has_max_unused_seconds() &&
                         UnusedSeconds(entry) > static_cast<double>(request.max_unused_seconds());
    const bool goes = !abandoned() && (all || too_large || too_old);
    const absl::Status removal = goes ? disk_.modules.Remove(entry.key) : absl::OkStatus();
    failure.Update(removal);
    if (goes && removal.ok()) {
      response.set_removed_entries(response.removed_entries() + 1);
      response.set_removed_bytes(response.removed_bytes() + entry.bytes);
    } else {
      oldest_kept = std::min(oldest_kept, entry.last_use);
    }
  }
  for (const DiskStore::Entry& note : disk_.notes.List()) {
    if (note.last_use < oldest_kept) failure.Update(disk_.notes.Remove(note.key));
  }
  if (all) memory_.Clear();
  disk_.quota.Sweep();
  if (!failure.ok()) {
    return FailedPrecondition("{} entries were removed, but some cannot be: {}",
                              response.removed_entries(), Printable(Message(failure)));
  }
  response.set_kept_entries(entries.size() - response.removed_entries());
  response.set_kept_bytes(total - response.removed_bytes());
  return response;
}

}  // namespace kcd
