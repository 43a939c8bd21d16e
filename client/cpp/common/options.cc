#include "client/cpp/common/options.h"

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/environment.h"
#include "base/locations.h"
#include "base/text.h"
#include "base/units.h"

namespace kcd::client {
namespace {

namespace fs = std::filesystem;

template <class T, class Parse>
absl::Status Read(const char* name, T& field, const Parse& parse) {
  const std::string text(absl::StripAsciiWhitespace(VariableOrEmpty(name)));
  if (text.empty()) return absl::OkStatus();
  const auto value = parse(text);
  if (value.ok()) field = static_cast<T>(*value);
  return At(name, value.status());
}

absl::StatusOr<bool> ParseFlag(const std::string& text) {
  if (bool on = false; absl::SimpleAtob(text, &on)) return on;
  return InvalidArgument("{} is neither 1 nor 0", Quoted(text));
}

fs::path FindReproFolder() {
  std::error_code no_working_folder;
  const fs::path home = VariableOrEmpty("HOME");
  if (const std::string given = VariableOrEmpty("KCD_REPRO_DIR"); !given.empty()) {
    if (given.starts_with("~/") && home.is_absolute()) return home / given.substr(2);
    return fs::absolute(given, no_working_folder);
  }
  if (const fs::path state = VariableOrEmpty("XDG_STATE_HOME"); state.is_absolute())
    return state / "kcd/repros";
  return home.is_absolute() ? home / ".local/state/kcd/repros" : "";
}

absl::StatusOr<repro::Settings> ReadReproSettings() {
  repro::Settings settings{.folder = FindReproFolder()};
  KCD_RETURN_IF_ERROR(Read("KCD_REPRO_LEVEL", settings.level, [](const std::string& text) {
    return ParseCount(text, 0, static_cast<size_t>(repro::Level::kCheck));
  }));
  KCD_RETURN_IF_ERROR(Read("KCD_REPRO_DIR_SIZE", settings.folder_bytes, ParseSize));
  KCD_RETURN_IF_ERROR(Read("KCD_REPRO_SHRINK_TIME", settings.shrink_time, ParseDuration));
  KCD_RETURN_IF_ERROR(Read("KCD_REPRO_IGNORE_NON_FLOAT", settings.ignore_non_float, ParseFlag));
  KCD_RETURN_IF_ERROR(Read("KCD_REPRO_CHECK_ALL", settings.check_all, ParseFlag));
  return settings;
}

absl::StatusOr<BundleOptions> ReadBundleOptions() {
  const std::string only = VariableOrEmpty("KCD_BUNDLE_ONLY");
  if (!only.empty() && only != "0" && only != "1") {
    return InvalidArgument("KCD_BUNDLE_ONLY is {}; set it to 1 or 0", Quoted(only));
  }
  return BundleOptions{
      .paths = absl::StrSplit(VariableOrEmpty("KCD_BUNDLE"), ':', absl::SkipEmpty()),
      .only = only == "1"};
}

}  // namespace

Options Options::FromEnvironment() {
  const std::string no_tuning = VariableOrEmpty("KCD_NO_TUNING");
  return {
      .address = VariableOrEmpty("KCD_ADDRESS"),
      .system_socket = FindVariable("KCD_SYSTEM_SOCKET").value_or(std::string(kSystemSocket)),
      .nvrtc_is_named = FindVariable("KCD_NVRTC").has_value(),
      .tls = {.server_ca = VariableOrEmpty("KCD_SERVER_CA"),
              .certificate = VariableOrEmpty("KCD_CLIENT_CERT"),
              .key = VariableOrEmpty("KCD_CLIENT_KEY")},
      .trust_host_code = VariableOrEmpty("KCD_TRUST_HOST_CODE") == "1",
      .no_tuning = !no_tuning.empty() && no_tuning != "0",
      .bundles = ReadBundleOptions(),
      .repros = ReadReproSettings(),
  };
}

}  // namespace kcd::client
