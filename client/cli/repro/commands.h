// `replay` and `minify` (docs/repros.md).

#pragma once

#include <memory>
#include <string>

#include "base/status.h"
#include "client/cli/support/command.h"
#include "client/cpp/connection/connection.h"

namespace kcd::cli {

struct ReproOptions {
  std::string file;
  std::string target;
  // For `replay`.
  bool trust_host_code = false;
  // The rest is for `minify`.
  std::string output;
  std::string test;
  std::string time_limit;
  size_t jobs = 0;
};

absl::Status Replay(const std::shared_ptr<client::Connection>& connection,
                    const ReproOptions& options);
absl::Status Minify(const std::shared_ptr<client::Connection>& connection,
                    const ReproOptions& options);

// The other end of client::repro::AskHelper, on standard input and output.
absl::Status ServeHelper();

void DeclareRepros(CLI::App& app, Actions& actions);

}  // namespace kcd::cli
