// How a part of kcdctl declares its commands.

#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <map>

#include "client/cli/commands.h"

namespace kcd::cli {

// What each command does, by name, once its flags are parsed. An action owns those flags' values.
using Actions =
    std::map<std::string, std::function<absl::Status(const std::shared_ptr<client::Connection>&)>>;

inline constexpr const char* kTargetHelp =
    "Such as sm_90a or host. Default: the request's, or this machine's GPU";

// A flag that takes one NAME=`what` each time that it is given.
void AddAssignments(CLI::App& command, const std::string& flag, std::vector<std::string>& into,
                    const std::string& what, const std::string& help);

// A command that runs a request or an artifact on inputs.
CLI::App& AddTrial(CLI::App& app, const std::string& name, const std::string& help,
                   RunOptions& into);

void DeclareBundles(CLI::App& app, Actions& actions);
void DeclareRepros(CLI::App& app, Actions& actions);
void DeclareTuning(CLI::App& app, Actions& actions);

}  // namespace kcd::cli
