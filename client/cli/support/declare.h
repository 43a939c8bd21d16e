// How a part of kcdctl declares its commands.

#pragma once

#include <CLI/CLI.hpp>

#include "client/cli/support/command.h"

namespace kcd::cli {

inline constexpr const char* kTargetHelp =
    "Such as sm_90a or host. Default: the request's, or this machine's GPU";

// A flag that takes one NAME=`what` each time that it is given.
void AddAssignments(CLI::App& command, const std::string& flag, std::vector<std::string>& into,
                    const std::string& what, const std::string& help);

// A command that runs a request or an artifact on inputs.
CLI::App& AddTrial(CLI::App& app, const std::string& name, const std::string& help,
                   RunOptions& into);

}  // namespace kcd::cli
