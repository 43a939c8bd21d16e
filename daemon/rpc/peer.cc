#include "daemon/rpc/peer.h"

#include <sys/socket.h>
#include <unistd.h>

#include <climits>

#include "base/units.h"

namespace kcd {

// gRPC names a plain connection that was handed to it by its descriptor, which stays open for as
// long as the connection has a call. It names one with TLS by its address.
constexpr std::string_view kPlain = "fd:";

std::optional<uid_t> PeerUser(std::string_view peer) {
  if (!peer.starts_with(kPlain)) return std::nullopt;
  const absl::StatusOr<size_t> number = ParseCount(peer.substr(kPlain.size()), 0, INT_MAX);
  const int fd = number.ok() ? static_cast<int>(*number) : -1;
  int domain = 0;
  ucred credentials{};
  const auto read = [fd](int option, auto& value) {
    socklen_t length = sizeof value;
    return getsockopt(fd, SOL_SOCKET, option, &value, &length) == 0;
  };
  if (!read(SO_DOMAIN, domain) || domain != AF_UNIX || !read(SO_PEERCRED, credentials)) {
    return std::nullopt;
  }
  return credentials.uid;
}

absl::Status CheckOperator(std::string_view peer, std::string_view what) {
  const std::optional<uid_t> user = PeerUser(peer);
  if (user == geteuid() || user == 0) return absl::OkStatus();
  return absl::PermissionDeniedError(
      fmt::format("only the daemon's own user or root, through a unix socket, can {}", what));
}

}  // namespace kcd
