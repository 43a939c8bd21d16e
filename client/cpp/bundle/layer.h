// Serves requests from the process's bundles, and keeps what it has used. Any thread may call
// these, and so may a forked process.

#pragma once

#include <filesystem>
#include <memory>

#include "client/cpp/connection.h"

namespace kcd::client {

// The process's first compile loads the bundles of KCD_BUNDLE, and reads KCD_BUNDLE_ONLY.
absl::StatusOr<Compiler> WithBundles(Compiler inner, const std::shared_ptr<Connection>& connection);

// Whether no daemon may be asked. It reads the environment as a compile does.
absl::StatusOr<bool> RunsFromBundlesAlone();

struct LoadOptions {
  bool only = false;
  bool trust_host_code = false;
};

// As in kcd/bundle.h. Each gives the number of artifacts.
absl::StatusOr<size_t> LoadArtifacts(const std::filesystem::path& path, const LoadOptions& options);
absl::StatusOr<size_t> SaveArtifacts(const std::filesystem::path& path, const Hooks& hooks);

}  // namespace kcd::client
