#include "client/cpp/repro/settings.h"

#include <array>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/text.h"
#include "base/units.h"

namespace kcd::client::repro {
namespace {

namespace fs = std::filesystem;

std::string Value(const char* name) {
  const char* value = std::getenv(name);
  return std::string(absl::StripAsciiWhitespace(value ? value : ""));
}

template <class T, class Parse>
absl::Status Read(const char* name, T& field, const Parse& parse) {
  const std::string text = Value(name);
  if (text.empty()) return absl::OkStatus();
  const auto value = parse(text);
  if (value.ok()) field = static_cast<T>(*value);
  return At(name, value.status());
}

absl::StatusOr<bool> ParseFlag(const std::string& text) {
  if (bool on = false; absl::SimpleAtob(text, &on)) return on;
  return InvalidArgument("{} is neither 1 nor 0", Quoted(text));
}

fs::path FindFolder() {
  std::error_code no_working_folder;
  const fs::path home = Value("HOME");
  if (const std::string given = Value("KCD_REPRO_DIR"); !given.empty()) {
    if (given.starts_with("~/") && home.is_absolute()) return home / given.substr(2);
    return fs::absolute(given, no_working_folder);
  }
  if (const fs::path state = Value("XDG_STATE_HOME"); state.is_absolute())
    return state / "kcd/repros";
  return home.is_absolute() ? home / ".local/state/kcd/repros" : "";
}

}  // namespace

absl::StatusOr<Settings> Settings::FromEnvironment() {
  Settings settings{.folder = FindFolder()};
  KCD_RETURN_IF_ERROR(Read("KCD_REPRO_LEVEL", settings.level, [](const std::string& text) {
    return ParseCount(text, 0, static_cast<size_t>(Level::kCheck));
  }));
  KCD_RETURN_IF_ERROR(Read("KCD_REPRO_DIR_SIZE", settings.folder_bytes, ParseSize));
  KCD_RETURN_IF_ERROR(Read("KCD_REPRO_SHRINK_TIME", settings.shrink_time, ParseDuration));
  KCD_RETURN_IF_ERROR(Read("KCD_REPRO_IGNORE_NON_FLOAT", settings.ignore_non_float, ParseFlag));
  KCD_RETURN_IF_ERROR(Read("KCD_REPRO_CHECK_ALL", settings.check_all, ParseFlag));
  return settings;
}

// A worker's environment is fixed but for LD_LIBRARY_PATH, so no variable of NVRTC's or of the
// host compiler's is here.
std::span<const Variable> RecordedVariables() {
  static constexpr auto kVariables = std::to_array<Variable>({
      // For a daemon that the client starts.
      {"KCD_COMPILE_TIMEOUT"},
      {"KCD_WORKER_MEMORY"},
      {"KCD_CUDA_HEADERS"},
      {"KCD_CXX"},
      {"KCD_NVRTC"},
      {"CUDA_HOME"},
      {"CUDA_PATH"},
      {"LD_LIBRARY_PATH"},
      // What may stand in for the daemon's own choice of artifact.
      {"KCD_BUNDLE"},
      {"KCD_BUNDLE_ONLY"},
      {"KCD_NO_TUNING"},
      // The driver's.
      {"CUDA_VISIBLE_DEVICES"},
      {"CUDA_DISABLE_JIT", true},
      {"CUDA_DISABLE_PTX_JIT", true},
      {"CUDA_FORCE_JIT", true},
      {"CUDA_FORCE_PTX_JIT", true},
      {"CUDA_LAUNCH_BLOCKING", true},
      {"CUDA_MODULE_LOADING", true},
      // A host kernel's threads, and which of glibc's math functions it gets.
      {"OMP_NUM_THREADS", true},
      {"GLIBC_TUNABLES"},
  });
  return kVariables;
}

}  // namespace kcd::client::repro
