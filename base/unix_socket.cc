#include "base/unix_socket.h"

#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "base/process_limits.h"
#include "base/text.h"

namespace kcd {

absl::StatusOr<sockaddr_un> UnixAddress(const std::filesystem::path& path) {
  if (path.native().size() > kMaxSocketPath) {
    return InvalidArgument(
        "the path {} has {} bytes, and for a unix socket the limit is {}; choose a shorter one",
        Quoted(path.native()), path.native().size(), kMaxSocketPath);
  }
  sockaddr_un address{.sun_family = AF_UNIX};
  path.native().copy(address.sun_path, kMaxSocketPath);
  return address;
}

absl::StatusOr<UnixConnection> ConnectUnix(const std::filesystem::path& path) {
  KCD_ASSIGN_OR_RETURN(const sockaddr_un address, UnixAddress(path));
  UniqueFd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd || connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    const int error = errno;
    if (error == EAGAIN) return UnixConnection{};
    return absl::UnavailableError(std::generic_category().message(error) + LimitsBehind(error));
  }
  ucred listener{};
  socklen_t length = sizeof listener;
  getsockopt(fd.get(), SOL_SOCKET, SO_PEERCRED, &listener, &length);
  return UnixConnection{std::move(fd), listener.pid};
}

}  // namespace kcd
