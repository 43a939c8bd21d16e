#include "cache/disk_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <ctime>
#include <optional>
#include <vector>

#include "base/file.h"
#include "cache/entry.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

constexpr size_t kShardDigits = 2;
constexpr size_t kNameDigits = 2 * sizeof(Digest) - kShardDigits;
// A temporary file of this age has lost its writer.
constexpr time_t kAbandonedSeconds = 3600;

struct File {
  std::string path;
  uint64_t bytes;
  std::pair<time_t, int64_t> last_use;
};

std::optional<File> RegularFile(const fs::path& path) {
  struct stat info{};
  if (lstat(path.c_str(), &info) != 0 || !S_ISREG(info.st_mode)) return std::nullopt;
  return File{path.string(),
              static_cast<uint64_t>(info.st_size),
              {info.st_mtim.tv_sec, info.st_mtim.tv_nsec}};
}

bool IsHex(std::string_view name, size_t digits) {
  return name.size() == digits && name.find_first_not_of("0123456789abcdef") == name.npos;
}

std::vector<fs::path> Children(const fs::path& folder) {
  std::vector<fs::path> children;
  std::error_code error;
  for (fs::directory_iterator it(folder, error); !error && it != fs::end(it); it.increment(error)) {
    children.push_back(it->path());
  }
  return children;
}

// Goes by names, so that a folder given by mistake loses none of its own files.
std::vector<File> ListEntriesAndTidy(const fs::path& folder, const std::stop_token& stop) {
  std::vector<File> entries;
  for (const fs::path& shard : Children(folder)) {
    if (stop.stop_requested()) break;
    if (!IsHex(shard.filename().native(), kShardDigits)) continue;
    for (const fs::path& path : Children(shard)) {
      std::optional<File> file = RegularFile(path);
      if (!file) continue;
      const std::string name = path.filename();
      if (IsHex(name, kNameDigits)) {
        entries.push_back(*std::move(file));
      } else if (IsTemporaryName(name) &&
                 file->last_use.first < time(nullptr) - kAbandonedSeconds) {
        unlink(path.c_str());
      }
    }
  }
  return entries;
}

Digest KeyAt(const std::string& path) {
  std::string digits = path.substr(path.size() - kNameDigits - 1 - kShardDigits);
  digits.erase(kShardDigits, 1);
  Digest key{};
  for (size_t i = 0; i < key.size(); ++i) {
    std::from_chars(digits.data() + 2 * i, digits.data() + 2 * i + 2, key[i], 16);
  }
  return key;
}

// Whoever can write an entry chooses the code that its readers run, so new folders are private.
absl::Status MakeFolders(const fs::path& folder) {
  if (mkdir(folder.c_str(), 0700) == 0 || errno == EEXIST) return absl::OkStatus();
  if (errno == ENOENT && folder.has_parent_path()) {
    KCD_RETURN_IF_ERROR(MakeFolders(folder.parent_path()));
    if (mkdir(folder.c_str(), 0700) == 0 || errno == EEXIST) return absl::OkStatus();
  }
  return ErrnoStatus(errno, folder.native());
}

// The kernel's own stamp is too coarse to order uses that are milliseconds apart.
void MarkUsed(const fs::path& path) {
  timespec times[2] = {{.tv_nsec = UTIME_OMIT}, {}};
  clock_gettime(CLOCK_REALTIME, &times[1]);
  if (utimensat(AT_FDCWD, path.c_str(), times, 0) != 0) {
    utimensat(AT_FDCWD, path.c_str(), nullptr, 0);  // All that one may do to another's file.
  }
}

}  // namespace

DiskStore::DiskStore(fs::path folder, uint64_t capacity_bytes, OnHealthChange on_health_change)
    : folder_(std::move(folder)),
      capacity_bytes_(capacity_bytes),
      on_health_change_(std::move(on_health_change)),
      stats_{.capacity_bytes = capacity_bytes},
      sweeper_([this](const std::stop_token& stop) { SweepWhenDue(stop); }) {}

Blob DiskStore::Get(const Digest& key) {
  absl::StatusOr<std::string> value = Peek(key);
  if (!value.ok()) return nullptr;

  MarkUsed(PathOf(key));
  const std::lock_guard lock(mutex_);
  ++stats_.hits;
  return MakeBlob(*std::move(value));
}

void DiskStore::NoteUse(const Digest& key) {
  if (!folder_.empty()) MarkUsed(PathOf(key));
}

void DiskStore::Put(const Digest& key, const Blob& value) {
  const absl::Status status = Write(key, *value);
  std::unique_lock lock(mutex_);
  const bool changed = status.ok() != stats_.problem.empty();
  stats_.problem = Message(status);
  lock.unlock();
  if (changed && on_health_change_) on_health_change_(status);
}

StoreStats DiskStore::Stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void DiskStore::Sweep(const std::stop_token& stop) {
  const std::lock_guard one_at_a_time(sweep_mutex_);
  std::unique_lock lock(mutex_);
  sweep_due_ = false;
  written_since_sweep_ = 0;
  lock.unlock();

  std::vector<File> files = ListEntriesAndTidy(folder_, stop);
  uint64_t entries = files.size();
  uint64_t bytes = 0;
  for (const File& file : files) bytes += file.bytes;
  if (bytes > capacity_bytes_) {
    std::ranges::sort(files, {}, &File::last_use);
    for (const File& file : files) {
      if (bytes <= capacity_bytes_ - capacity_bytes_ / 10 || stop.stop_requested()) break;
      if (unlink(file.path.c_str()) != 0 && errno != ENOENT) continue;
      --entries;
      bytes -= file.bytes;
    }
  }

  lock.lock();
  stats_.entries = entries;
  stats_.bytes = bytes;
  // The scan may have missed what was written meanwhile. That leaves the counts a little low, and
  // needs another scan only where it could hide an overflow.
  if (written_since_sweep_ > 0 && bytes + written_since_sweep_ > capacity_bytes_) sweep_due_ = true;
}

std::vector<DiskStore::Entry> DiskStore::List() const {
  std::vector<File> files = ListEntriesAndTidy(folder_, {});
  std::ranges::sort(files, {}, &File::last_use);
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  std::vector<Entry> entries;
  entries.reserve(files.size());
  for (const auto& [path, bytes, last_use] : files) {
    const double unused = static_cast<double>(now.tv_sec - last_use.first) +
                          1e-9 * static_cast<double>(now.tv_nsec - last_use.second);
    entries.push_back({KeyAt(path), bytes, std::max(unused, 0.0)});
  }
  return entries;
}

absl::StatusOr<std::string> DiskStore::Peek(const Digest& key) const {
  const fs::path path = PathOf(key);
  if (folder_.empty() || !RegularFile(path)) return absl::NotFoundError("");
  KCD_ASSIGN_OR_RETURN(const std::string entry, ReadFile(path, kMaxEntryBytes));
  return DecodeEntry(key, entry);
}

bool DiskStore::Remove(const Digest& key) {
  return !folder_.empty() && unlink(PathOf(key).c_str()) == 0;
}

fs::path DiskStore::PathOf(const Digest& key) const {
  const std::string name = Hex(key);
  return folder_ / name.substr(0, kShardDigits) / name.substr(kShardDigits);
}

absl::Status DiskStore::Write(const Digest& key, std::string_view value) {
  if (folder_.empty()) return FailedPrecondition("there is no folder to keep it in");
  KCD_ASSIGN_OR_RETURN(const std::string entry, EncodeEntry(key, value));
  if (entry.size() > capacity_bytes_) return absl::OkStatus();

  const fs::path path = PathOf(key);
  const std::optional<File> old = RegularFile(path);
  if (!old) unlink(path.c_str());  // A link or a pipe in its place would be written through.
  KCD_RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  KCD_RETURN_IF_ERROR(WriteFileAtomically(path, entry));
  MarkUsed(path);

  const std::lock_guard lock(mutex_);
  stats_.entries += old ? 0 : 1;
  stats_.bytes += entry.size() - std::min(stats_.bytes, old ? old->bytes : 0);
  written_since_sweep_ += entry.size();
  // Only a scan sees what other processes have added to the folder.
  if (stats_.bytes > capacity_bytes_ || written_since_sweep_ > capacity_bytes_ / 10) {
    sweep_due_ = true;
    sweep_wanted_.notify_one();
  }
  return absl::OkStatus();
}

void DiskStore::SweepWhenDue(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    std::unique_lock lock(mutex_);
    if (!sweep_wanted_.wait(lock, stop, [this] { return sweep_due_; })) return;
    lock.unlock();
    Sweep(stop);
  }
}

}  // namespace kcd
