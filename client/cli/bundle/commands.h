// `kcdctl bundle`, and `kcdctl inspect` of a bundle. Their --help says what each does.

#pragma once

#include <string>
#include <vector>

#include "client/cli/support/command.h"
#include "kcd/v1/bundle.pb.h"

namespace kcd::cli {

struct ExportOptions {
  std::string file;
  // Requests, artifacts and bundles. With none, the daemon's cache.
  std::vector<std::string> inputs;
  std::vector<std::string> targets;
  bool partial = false;
};

struct ImportOptions {
  std::string file;
  bool trust_host_code = false;
  bool publish = false;
};

absl::Status ExportBundle(client::Connection& connection, const ExportOptions& options);
absl::Status ImportBundle(const client::Connection& connection, const ImportOptions& options);
absl::Status InspectBundle(const v1::Bundle& bundle, const InspectOptions& options);

// "3 artifacts and 1 tuning record".
std::string Contents(size_t artifacts, size_t tuning_records);

void DeclareBundles(CLI::App& app, Actions& actions);

}  // namespace kcd::cli
