#include "cache/disk_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ctime>

#include "base/file.h"
#include "base/private_folder.h"
#include "cache/disk_layout.h"
#include "cache/entry.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

// A sweep may remove the entry's folder, while that is empty, from under its writer.
constexpr int kWriteAttempts = 3;

// The kernel's own stamp is too coarse to order uses that are milliseconds apart.
bool MarkUsed(const fs::path& path) {
  timespec times[2] = {{.tv_nsec = UTIME_OMIT}, {}};
  clock_gettime(CLOCK_REALTIME, &times[1]);
  return utimensat(AT_FDCWD, path.c_str(), times, AT_SYMLINK_NOFOLLOW) == 0;
}

struct Written {
  // What the entry and any growth of its folder take, and what the entry before it took.
  uint64_t bytes;
  uint64_t replaced_bytes;
};

absl::StatusOr<Written> WriteEntry(const fs::path& folder, const fs::path& path,
                                   std::string_view entry) {
  const uint64_t replaced = BytesOf(path);
  const uint64_t shard = BytesOf(path.parent_path());
  absl::Status status = absl::NotFoundError("");
  for (int attempt = 0; attempt < kWriteAttempts && absl::IsNotFound(status); ++attempt) {
    status = KeepPrivate(folder);
    if (status.ok()) status = MakePrivateFolders(path.parent_path());
    if (status.ok()) status = ReplacePrivateFile(path, entry);
  }
  KCD_RETURN_IF_ERROR(status);
  MarkUsed(path);
  return Written{BytesOf(path) + std::max(BytesOf(path.parent_path()), shard) - shard, replaced};
}

}  // namespace

DiskStore::DiskStore(absl::StatusOr<fs::path> folder, DiskQuota& quota, DiskThreads& threads,
                     OnHealthChange on_health_change)
    : folder_(std::move(folder)),
      quota_(quota),
      threads_(threads),
      on_health_change_(std::move(on_health_change)) {
  Report(folder_.status());
}

Blob DiskStore::Get(const Digest& key) {
  absl::StatusOr<std::string> value = Peek(key);
  if (!value.ok()) return nullptr;

  NoteUse(key);
  const std::scoped_lock lock(mutex_);
  ++hits_;
  return MakeBlob(*std::move(value));
}

void DiskStore::NoteUse(const Digest& key) {
  if (folder_.ok()) threads_.Run([path = PathOfEntry(*folder_, key)] { return MarkUsed(path); });
}

void DiskStore::Put(const Digest& key, const Blob& value) { Report(Write(key, *value)); }

StoreStats DiskStore::Stats() const {
  const std::scoped_lock lock(mutex_);
  return {.entries = quota_.entries(folder()),
          .bytes = quota_.bytes(),
          .capacity_bytes = quota_.capacity_bytes(),
          .hits = hits_,
          .problem = problem_};
}

std::vector<DiskStore::Entry> DiskStore::List() const {
  std::vector<Entry> entries;
  for (const DiskFile& file : ListAndTidy(folder()).entries) {
    entries.push_back({KeyOfEntry(file.path), file.bytes, file.last_use});
  }
  std::ranges::sort(entries, {}, &Entry::last_use);
  return entries;
}

absl::StatusOr<std::string> DiskStore::Peek(const Digest& key) const {
  if (!folder_.ok()) return absl::NotFoundError("");
  const auto read = [path = PathOfEntry(*folder_, key)] {
    return ReadOwnFile(path, kMaxEntryBytes);
  };
  KCD_ASSIGN_OR_RETURN(const std::string entry,
                       threads_.Run(read).value_or(absl::NotFoundError("")));
  return DecodeEntry(key, entry);
}

absl::Status DiskStore::Remove(const Digest& key) {
  KCD_RETURN_IF_ERROR(folder_.status());
  const fs::path path = PathOfEntry(*folder_, key);
  if (unlink(path.c_str()) == 0 || errno == ENOENT) return absl::OkStatus();
  return ErrnoStatus(errno, path.native());
}

absl::Status DiskStore::Write(const Digest& key, std::string_view value) {
  KCD_RETURN_IF_ERROR(folder_.status());
  KCD_ASSIGN_OR_RETURN(std::string entry, EncodeEntry(key, value));
  if (entry.size() > quota_.capacity_bytes()) return absl::OkStatus();

  const auto written = threads_.Run([folder = *folder_, key, entry = std::move(entry)] {
    return WriteEntry(folder, PathOfEntry(folder, key), entry);
  });
  if (!written)
    return absl::UnavailableError(folder_->native() + " is on a disk that does not answer");
  KCD_RETURN_IF_ERROR(written->status());
  quota_.Add(*folder_, (*written)->bytes, (*written)->replaced_bytes);
  return absl::OkStatus();
}

void DiskStore::Report(const absl::Status& health) {
  std::unique_lock lock(mutex_);
  const bool changed = health.ok() != problem_.empty();
  problem_ = Message(health);
  lock.unlock();
  if (changed && on_health_change_) on_health_change_(health);
}

}  // namespace kcd
