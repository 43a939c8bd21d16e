// What kernels need of a daemon, and how a call that waits for one reaches back to its caller.

#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "base/awake_clock.h"
#include "base/status.h"
#include "client/cpp/common/fork_gate.h"
#include "kcd/v1/request.pb.h"

namespace kcd::client {

// Either hook may be empty. Both run on the calling thread.
struct Hooks {
  static constexpr std::chrono::milliseconds kPollInterval{50};

  // Asked at least once in each interval of a wait. If it says yes, the call ends as CANCELLED.
  std::function<bool()> interrupted;
  std::function<void(const std::string&)> warn;

  // It also lets a fork through, so that none waits long for a thread that polls.
  absl::Status Poll() const {
    AllowingForks([] {});
    return interrupted && interrupted() ? absl::CancelledError("interrupted") : absl::OkStatus();
  }

  // The same hooks, which also read `clock` at each poll and so keep it running through a wait.
  Hooks Reading(AwakeClock& clock) const {
    const auto poll = [&clock, inner = interrupted] {
      clock.Read();
      return inner && inner();
    };
    return {.interrupted = poll, .warn = warn};
  }
};

// Gives the bytes of a request's artifact.
using Compiler =
    std::function<absl::StatusOr<std::string>(const v1::CompileKernelRequest&, const Hooks&)>;

}  // namespace kcd::client
