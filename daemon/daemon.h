#pragma once

#include "base/file.h"
#include "base/status.h"
#include "daemon/settings/settings.h"

namespace kcd {

// Serves until the daemon is told to stop, or has been idle for long enough. `signals` is a
// signalfd of those that stop it. Call this on the main thread.
//
// ABORTED means that the compiler was replaced, and that a new daemon would do well.
absl::Status RunDaemon(const Settings& settings, UniqueFd signals);

}  // namespace kcd
