// The layer that fetches a daemon's tuning records.

#pragma once

#include <memory>

#include "client/cpp/connection/connection.h"

namespace kcd::client {

// After the first compile that reaches the daemon, and never again, gives the process that daemon's
// tuning records (records.h). It changes no request: a TunedKernel follows a record when it is
// bound, since only then are the device and the shapes known.
Compiler WithTuning(Compiler inner, const std::shared_ptr<Connection>& connection);

}  // namespace kcd::client
