// Serves requests from the process's bundles, and keeps what it has used. Any thread may call
// these, and so may a forked process.

#pragma once

#include <filesystem>

#include "client/cpp/common/compiler.h"
#include "client/cpp/common/options.h"

namespace kcd::client {

// The process's first compile loads the bundles that its client's options name, for every client.
Compiler WithBundles(Compiler inner, const Options& options);

// Whether no daemon may be asked. Like a compile, it first loads the options' bundles, and so their
// tuning records.
absl::StatusOr<bool> RunsFromBundlesAlone(const Options& options);

struct LoadOptions {
  bool only = false;
  bool trust_host_code = false;
};

// As in kcd/bundle.h. Each gives the number of artifacts.
absl::StatusOr<size_t> LoadArtifacts(const std::filesystem::path& path, const LoadOptions& options);
absl::StatusOr<size_t> SaveArtifacts(const std::filesystem::path& path, const Hooks& hooks);

}  // namespace kcd::client
