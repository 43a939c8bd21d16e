#include "client/cpp/repro/folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/file.h"
#include "base/private_folder.h"
#include "base/sha256.h"
#include "base/units.h"
#include "client/cpp/common/fork_gate.h"

namespace kcd::client::repro {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigits = 16;
constexpr const char* kHex = "0123456789abcdef";
// Each write lists the folder.
constexpr size_t kMostFiles = 1000;
constexpr std::chrono::seconds kLockLimit{2};

struct Stored {
  bool failed = false;
  fs::file_time_type time;
  uint64_t bytes = 0;
  fs::path path;

  auto operator<=>(const Stored&) const = default;
};

bool IsOurs(const fs::path& path) {
  const std::string stem = path.stem();
  const size_t dash = stem.find_last_not_of(kHex);
  return path.extension() == ".repro" && dash != stem.npos && stem[dash] == '-' &&
         stem.size() - dash == kDigits + 1;
}

// At level 3, a process that dies as it writes is to be expected.
bool IsAbandoned(const fs::directory_entry& entry) {
  std::error_code gone;
  return IsTemporaryName(entry.path().filename().native()) &&
         entry.last_write_time(gone) < fs::file_time_type::clock::now() - std::chrono::minutes(10);
}

void MakeRoom(const fs::path& file, uint64_t room, const fs::path& spared) {
  std::vector<Stored> files;
  uint64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator it(file.parent_path(), error); !error && it != fs::end(it);
       it.increment(error)) {
    std::error_code gone;
    if (IsAbandoned(*it)) fs::remove(*it, gone);
    if (!IsOurs(*it) || it->path() == file || it->path() == spared) continue;
    Stored stored{!it->path().filename().native().starts_with("before"), it->last_write_time(gone),
                  it->file_size(gone), *it};
    if (gone) continue;
    total += stored.bytes;
    files.push_back(std::move(stored));
  }
  std::ranges::sort(files);
  const size_t most = kMostFiles - (spared.empty() ? 1 : 2);
  for (size_t i = 0; i < files.size() && (total > room || files.size() - i > most); ++i) {
    fs::remove(files[i].path, error);
    total -= files[i].bytes;
  }
}

}  // namespace

absl::StatusOr<fs::path> Keep(const Settings& settings, std::string_view occasion, Repro repro,
                              const fs::path& spared) {
  const fs::path& folder = settings.folder;
  if (folder.empty()) return FailedPrecondition("there is no home folder; set KCD_REPRO_DIR");
  // Base64 adds a third, and a smaller repro may follow.
  repro.LimitInputs(std::min<uint64_t>(settings.folder_bytes, kMaxFileBytes) / 3 * 2);
  const std::string text = Encode(repro);
  std::error_code absent;
  const uint64_t spared_bytes = fs::file_size(spared, absent);
  const uint64_t needed = text.size() + (absent ? 0 : spared_bytes);
  if (needed > settings.folder_bytes) {
    return FailedPrecondition(
        "it needs {} bytes, and the folder may hold {}; raise KCD_REPRO_DIR_SIZE", needed,
        FormatSize(settings.folder_bytes));
  }
  // A repro holds the user's code and data.
  KCD_RETURN_IF_ERROR(MakePrivateFolders(folder));
  const UniqueFd lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock) return ErrnoStatus(errno, folder.native());
  // The lock only keeps the folder within its size, so a suspended holder is not waited for.
  AllowingForks([&] { LockWithin(lock.get(), kLockLimit); });
  // Closing would not unlock it while a process forked meanwhile has the descriptor.
  const absl::Cleanup unlock = [&] { flock(lock.get(), LOCK_UN); };

  fs::path file =
      folder / fmt::format("{}-{}.repro", occasion, Hex(Sha256Of(text)).substr(0, kDigits));
  MakeRoom(file, settings.folder_bytes - needed, spared);
  KCD_RETURN_IF_ERROR(ReplacePrivateFile(file, text));
  std::error_code optional;
  const fs::path latest = folder / "latest.repro";
  if (fs::is_symlink(latest, optional)) fs::remove(latest, optional);
  fs::create_symlink(file.filename(), latest, optional);
  return file;
}

}  // namespace kcd::client::repro
