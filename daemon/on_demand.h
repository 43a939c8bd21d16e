// A daemon that a client starts outlives that client, and serves all of the user's other jobs.

#pragma once

#include <filesystem>

#include "daemon/settings/settings.h"

namespace kcd {

// Drops all that it can of what the client passed on: resource limits, CPU affinity, priorities,
// the umask and the working folder. It makes the settings' paths absolute first. Call it before any
// thread starts.
void LeaveStartersJob(Settings& settings);

// Makes stderr the log beside this socket.
void MoveLogTo(const std::filesystem::path& socket);

}  // namespace kcd
