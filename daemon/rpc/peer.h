// Who is at the other end of a call. `peer` is what gRPC's context gives.

#pragma once

#include <sys/types.h>

#include <optional>
#include <string_view>

#include "base/status.h"

namespace kcd {

// The user, if the call came through a unix socket.
std::optional<uid_t> PeerUser(std::string_view peer);

// PERMISSION_DENIED but for the daemon's own user or root, through a unix socket. `what` follows
// "can" in the message.
absl::Status CheckOperator(std::string_view peer, std::string_view what);

}  // namespace kcd
