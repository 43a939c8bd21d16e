// Who is at the other end of a call. `peer` is what gRPC's context gives.

#pragma once

#include <sys/types.h>

#include <optional>
#include <string_view>

namespace kcd {

// The user, if the call came through a unix socket.
std::optional<uid_t> PeerUser(std::string_view peer);

// The daemon's own user or root, through a unix socket.
bool IsOperator(std::string_view peer);

// Such a peer is known only to hold a certificate, which may be a balancer's.
bool CameThroughTls(std::string_view peer);

}  // namespace kcd
