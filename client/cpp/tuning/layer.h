#pragma once

#include <memory>

#include "client/cpp/connection.h"

namespace kcd::client {

absl::StatusOr<Compiler> WithTuning(Compiler inner, const std::shared_ptr<Connection>& connection);

}  // namespace kcd::client
