// What `run` and `bench` share: from a file and flags to a kernel that is ready to launch.

#pragma once

#include <functional>
#include <map>
#include <string>

#include "client/cli/support/command.h"
#include "client/cli/support/device_memory.h"
#include "client/cpp/runtime/kernel.h"

namespace kcd::cli {

// A kernel, bound to operands that are on its device.
struct Trial {
  const v1::Artifact& artifact;
  const client::Binding& binding;
  const DeviceMemory& memory;
  std::vector<client::Word> words;
  uint64_t workspace = 0;
  // By the outputs' names.
  std::map<std::string, std::string> output_files;
  // Launches once and waits, with repros as their level says.
  std::function<absl::Status()> launch_watched;

  // That many times in a row, and then waits.
  absl::Status Launch(int64_t times = 1) const;
};

// `command` is for messages.
absl::Status WithTrial(const std::shared_ptr<client::Connection>& connection,
                       const RunOptions& options, std::string_view command,
                       const std::function<absl::Status(const Trial&)>& use);

}  // namespace kcd::cli
