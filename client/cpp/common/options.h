// The client's options, and the one place where they are read from the environment.
//
// Three things are read elsewhere, since they belong to the process and not to one client: where
// programs and sockets are (base/locations.h), OMP_NUM_THREADS (runtime/host_threads.h), and the
// variables that a repro records (repro/variables.h).

#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "base/status.h"

namespace kcd::client {

// The files for a tls: address. They are read at each connection, so they may be renewed in place.
struct TlsFiles {
  std::filesystem::path server_ca;
  std::filesystem::path certificate;
  // Empty if the key is in the certificate's file.
  std::filesystem::path key;
};

struct BundleOptions {
  std::vector<std::string> paths;
  // Whether no daemon may be asked.
  bool only = false;
};

namespace repro {

// Each level does all that the lower ones do. The numbers are those of KCD_REPRO_LEVEL.
enum class Level : uint8_t { kOff = 0, kFailures = 1, kShrink = 2, kBeforehand = 3, kCheck = 4 };

struct Settings {
  Level level = Level::kFailures;
  // Empty if the user has no home.
  std::filesystem::path folder;
  uint64_t folder_bytes = uint64_t{1} << 30;
  std::chrono::nanoseconds shrink_time = std::chrono::minutes(1);
  bool ignore_non_float = false;
  bool check_all = false;
};

}  // namespace repro

struct Options {
  static Options FromEnvironment();

  // unix:PATH, HOST:PORT, tls:HOST:PORT or an absolute path. If it is empty, the client uses the
  // system service where that can serve it, and otherwise the user's own daemon.
  std::string address;
  // Empty if there is no system service to try.
  std::filesystem::path system_socket;
  // A folder that is searched if NVRTC is in none of the usual places, unless `nvrtc_is_named`.
  std::filesystem::path nvrtc_fallback;
  bool nvrtc_is_named = false;
  TlsFiles tls;
  // Whether native code is accepted from a bundle, or from a TCP address without TLS.
  bool trust_host_code = false;
  bool no_tuning = false;

  // A malformed variable leaves an error here, which names it. Only the layer that needs the value
  // reports that, so commands such as `kcdctl stop` still work.
  absl::StatusOr<BundleOptions> bundles = BundleOptions{};
  absl::StatusOr<repro::Settings> repros = repro::Settings{};
};

}  // namespace kcd::client
