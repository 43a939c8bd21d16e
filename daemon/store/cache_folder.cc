#include "daemon/store/cache_folder.h"

#include <algorithm>

#include "base/private_folder.h"
#include "daemon/runtime/log.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

// The least is room for the compilers' fingerprints, which are slow to make again.
constexpr uint64_t kLeastStateBytes = uint64_t{64} << 10;
constexpr uint64_t kMostStateBytes = uint64_t{16} << 20;

absl::StatusOr<fs::path> Under(const fs::path& root, std::string_view name) {
  if (root.empty()) return FailedPrecondition("there is no folder to keep it in");
  absl::Status safe = CheckOwner(root);
  if (safe.ok()) safe = KeepPrivate(root / name);
  if (safe.ok()) return root / name;
  return FailedPrecondition("{}, so it is not used before the daemon's next start", Message(safe));
}

void LogHealth(const absl::Status& status) {
  if (status.ok()) {
    LogInfo("the disk cache works again");
  } else {
    LogWarning("the disk cache cannot store, so kernels stay in memory only ({}); see --cache-dir",
               Message(status));
  }
}

}  // namespace

CacheFolder::CacheFolder(const fs::path& root, uint64_t capacity_bytes)
    : CacheFolder(capacity_bytes, Under(root, "modules-v1"), Under(root, "requests-v1"),
                  Under(root, "state-v1"), Under(root, "tuning-v1")) {}

CacheFolder::CacheFolder(uint64_t capacity_bytes, const Folder& modules_folder,
                         const Folder& notes_folder, const Folder& state_folder,
                         Folder tuning_folder)
    : state_quota_(std::clamp(capacity_bytes / 8, kLeastStateBytes, kMostStateBytes),
                   {state_folder.value_or("")}),
      tuning(std::move(tuning_folder)),
      quota(capacity_bytes, {modules_folder.value_or(""), notes_folder.value_or("")},
            {state_folder.value_or(""), tuning.value_or("")}),
      modules(modules_folder, quota, threads_, LogHealth),
      notes(notes_folder, quota, threads_),
      state(state_folder, state_quota_, threads_) {}

}  // namespace kcd
