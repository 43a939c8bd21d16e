// The layers through which a kernel's requests pass on their way to a daemon.

#pragma once

#include <memory>

#include "client/cpp/connection.h"

namespace kcd::client {

// From the outside in: repros, bundles, tuning results, and `connection`.
absl::StatusOr<Compiler> LayeredCompiler(const std::shared_ptr<Connection>& connection);

}  // namespace kcd::client
