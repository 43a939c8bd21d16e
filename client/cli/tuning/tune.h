// `kcdctl tune` (docs/tuning-and-bundles.md).

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/cli/support/command.h"

namespace kcd::cli {

struct TuneFlags {
  RunOptions run;
  bool again = false;
  bool publish = false;
  bool json = false;
  // These two are instead of a file. Each of `forget` is the start of a key, or "all".
  bool list = false;
  std::vector<std::string> forget;
};

absl::Status Tune(const std::shared_ptr<client::Connection>& connection, const TuneFlags& flags);

void DeclareTuning(CLI::App& app, Actions& actions);

}  // namespace kcd::cli
