#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/certificates.h"
#include "base/status.h"
#include "cache/remote_settings.h"
#include "proto/support/target.h"

namespace kcd {

struct TlsSettings {
  TlsIdentity identity;
  // In PEM. A client must have a certificate from one of them.
  std::string client_authorities;
};

// All that an operator can choose. settings.cc has each one's flag, meaning and default.
struct Settings {
  std::vector<std::string> listen;
  // HOST:PORT, or empty.
  std::string metrics;
  bool shared = false;
  bool on_demand = false;
  bool allow_unconfined_source = false;
  // For every TCP socket.
  std::optional<TlsSettings> tls;
  bool allow_insecure_tcp = false;
  // Zero for never.
  std::chrono::nanoseconds idle_exit{};

  // Empty where there is nowhere to keep a cache.
  std::filesystem::path cache_dir;
  uint64_t cache_size = 0;
  uint64_t memory_cache_size = 0;
  RemoteSettings remote;
  bool remote_trust_writers = false;
  bool remote_trust_host_code = false;

  std::vector<std::filesystem::path> prefetch;
  std::vector<Target> targets;

  // Zero, if none is given, until DefaultWorkersTo.
  size_t workers = 0;
  size_t min_workers = 0;
  std::chrono::nanoseconds worker_idle{};
  size_t worker_compiles = 0;
  uint64_t worker_memory = 0;
  std::chrono::nanoseconds compile_timeout{};
  size_t max_queue = 0;

  // As it was given, until main puts the library's real path here.
  std::filesystem::path nvrtc;
  // Likewise, the C++ compiler for the host target.
  std::filesystem::path cxx;
  // If none is given, main puts here those that lie beside NVRTC.
  std::vector<std::filesystem::path> cuda_headers;
  // If none is given, main puts here the one that was installed with kcd.
  std::filesystem::path ready_dir;
  // Found by main.
  std::filesystem::path worker_program;

  // Names and values as they were written, for GetStatusResponse.settings.
  std::vector<std::pair<std::string, std::string>> shown;
};

// What --help or --version asks for.
struct TextToShow {
  std::string text;
};

// A flag wins over its variable, and that over the config file. An error names which was wrong.
absl::StatusOr<std::variant<Settings, TextToShow>> ParseSettings(int argc, const char* const* argv);

// It comes after parsing, since the settings can change how many CPUs the daemon may use.
void DefaultWorkersTo(size_t cpus, Settings& settings);

}  // namespace kcd
