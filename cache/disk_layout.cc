#include "cache/disk_layout.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "base/file.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;
using std::chrono::system_clock;

constexpr size_t kShardDigits = 2;
constexpr size_t kNameDigits = 2 * sizeof(Digest) - kShardDigits;
// A temporary file of this age has lost its writer.
constexpr std::chrono::hours kAbandoned{1};

bool IsHex(const fs::path& path, size_t digits) {
  const std::string name = path.filename();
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

}  // namespace

std::optional<DiskFile> StatFile(const fs::path& path) {
  struct stat info{};
  if (lstat(path.c_str(), &info) != 0) return std::nullopt;
  const auto modified =
      std::chrono::seconds(info.st_mtim.tv_sec) + std::chrono::nanoseconds(info.st_mtim.tv_nsec);
  // Some file systems count a new file's blocks only once they have written them.
  const int64_t bytes = std::max<int64_t>(info.st_blocks * S_BLKSIZE, info.st_size);
  return DiskFile{path, static_cast<uint64_t>(bytes), system_clock::time_point(modified),
                  S_ISREG(info.st_mode)};
}

uint64_t BytesOf(const fs::path& path) { return StatFile(path).value_or(DiskFile{}).bytes; }

uint64_t BytesUnder(const fs::path& folder) {
  uint64_t bytes = BytesOf(folder);
  std::error_code error;
  for (fs::recursive_directory_iterator it(folder, error); !error && it != fs::end(it);
       it.increment(error)) {
    bytes += BytesOf(*it);
  }
  return bytes;
}

fs::path PathOfEntry(const fs::path& folder, const Digest& key) {
  const std::string name = Hex(key);
  return folder / name.substr(0, kShardDigits) / name.substr(kShardDigits);
}

Digest KeyOfEntry(const fs::path& path) {
  const std::string digits = path.parent_path().filename().native() + path.filename().native();
  Digest key{};
  for (size_t i = 0; i < key.size(); ++i) {
    std::from_chars(digits.data() + 2 * i, digits.data() + 2 * i + 2, key[i], 16);
  }
  return key;
}

DiskListing ListAndTidy(const fs::path& folder, const std::stop_token& stop) {
  DiskListing listing{.folder_bytes = BytesOf(folder)};
  for (const fs::path& shard : Children(folder)) {
    if (stop.stop_requested()) break;
    if (!IsHex(shard, kShardDigits)) continue;
    const std::vector<fs::path> children = Children(shard);
    if (children.empty()) rmdir(shard.c_str());
    listing.folder_bytes += BytesOf(shard);
    for (const fs::path& path : children) {
      std::optional<DiskFile> file = StatFile(path);
      if (!file || !file->regular) continue;
      if (IsHex(path, kNameDigits)) {
        listing.entries.push_back(*std::move(file));
      } else if (IsTemporaryName(path.filename().native()) &&
                 file->last_use < system_clock::now() - kAbandoned) {
        unlink(path.c_str());
      }
    }
  }
  return listing;
}

}  // namespace kcd
