#include "daemon/peer.h"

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

bool IsOperator(std::string_view peer) {
  const std::optional<uid_t> user = PeerUser(peer);
  return user == geteuid() || user == 0;
}

bool CameThroughTls(std::string_view peer) { return !peer.starts_with(kPlain); }

}  // namespace kcd
