// A daemon that is there and does not answer, as when it was stopped by a signal or suspended with
// its job. It takes long to tell that from a busy one, so the finding is kept in the user's runtime
// folder for a while, and the user's other calls and processes do not wait as long again.

#pragma once

#include <optional>
#include <string>

#include "base/status.h"

namespace kcd::client {

// Records that the daemon at `address` is frozen, and returns FrozenError. `pid` is 0 if that is
// not known.
absl::Status NoteFrozen(const std::string& address, int pid);

// The UNAVAILABLE that says that a daemon is frozen. Making it records nothing.
absl::Status FrozenError(const std::string& address, int pid);
bool IsFrozen(const absl::Status& status);

// The pid that was noted, if the daemon at this address was found frozen lately.
std::optional<int> RecallFrozen(const std::string& address);
void ForgetFrozen(const std::string& address);

}  // namespace kcd::client
