// Has a fresh kcdctl do what this process cannot, or must survive: evaluating expressions, using
// gRPC after a fork, and running a kernel that may crash.

#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "base/status.h"
#include "client/cpp/connection/connection.h"

namespace kcd::client::repro {

// kcdctl's hidden command. It reads a Task, and writes a status code in one byte and then the
// answer or the message.
inline constexpr const char* kHelperCommand = "repro-helper";

struct Task {
  enum class Action : char {
    // Answers with a GetStatusResponse.
    kDescribeDaemon = 'd',
    // Holds a repro's results against the reference. Answers with a Failure, or nothing.
    kCheck = 'c',
    // Launches a repro's artifact, and then does as kCheck.
    kLaunch = 'l',
    // Only launches it. Answers with a repro that has the results.
    kCompute = 'r',
    // Answers with a smaller repro.
    kShrink = 's',
  };

  Action action = Action::kCheck;
  std::string repro;
  // Only the address, the system socket and the NVRTC fallback are sent. The helper reads the other
  // options from the environment that it inherits.
  Options connection;
  std::chrono::milliseconds time_limit{};

  static absl::StatusOr<Task> Read(std::string_view bytes);
};

// ABORTED, with the signal's name, if the helper dies.
absl::StatusOr<std::string> AskHelper(const Task& task, const Hooks& hooks);

}  // namespace kcd::client::repro
