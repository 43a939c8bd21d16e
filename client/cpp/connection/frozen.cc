#include "client/cpp/connection/frozen.h"

#include <chrono>
#include <climits>
#include <filesystem>

#include "absl/strings/cord.h"
#include "base/file.h"
#include "base/locations.h"
#include "base/sha256.h"
#include "base/text.h"
#include "base/units.h"

namespace kcd::client {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFrozenPayload = "kcd/frozen";
constexpr std::chrono::minutes kRemembered{5};

// Empty if the user has no runtime folder.
fs::path NoteFor(const std::string& address) {
  const absl::StatusOr<fs::path> folder = UserFolder();
  return folder.ok() ? *folder / (Hex(Sha256Of(address)).substr(0, 16) + ".frozen") : fs::path();
}

}  // namespace

absl::Status NoteFrozen(const std::string& address, int pid) {
  if (const fs::path note = NoteFor(address); !note.empty()) {
    ReplacePrivateFile(note, std::to_string(pid)).IgnoreError();
  }
  return FrozenError(address, pid);
}

absl::Status FrozenError(const std::string& address, int pid) {
  absl::Status status = absl::UnavailableError(
      pid > 0 ? fmt::format("the daemon at {0}, with pid {1}, does not answer, and may be stopped "
                            "or suspended; resume it, as with `kill -CONT {1}`, or restart it",
                            Printable(address), pid)
              : fmt::format("the daemon at {} does not answer, and may be stopped, suspended or "
                            "cut off; resume it or restart it",
                            Printable(address)));
  status.SetPayload(kFrozenPayload, absl::Cord());
  return status;
}

bool IsFrozen(const absl::Status& status) { return status.GetPayload(kFrozenPayload).has_value(); }

std::optional<int> RecallFrozen(const std::string& address) {
  const fs::path note = NoteFor(address);
  std::error_code absent;
  const fs::file_time_type noted = fs::last_write_time(note, absent);
  if (absent || noted + kRemembered < fs::file_time_type::clock::now()) return std::nullopt;
  return static_cast<int>(ParseCount(ReadFile(note, 16).value_or(""), 0, INT_MAX).value_or(0));
}

void ForgetFrozen(const std::string& address) {
  std::error_code absent;
  fs::remove(NoteFor(address), absent);
}

}  // namespace kcd::client
