// The sockets that clients connect to.
//
// The daemon accepts connections itself and hands them to gRPC. gRPC's own listeners would take
// over a live socket, cannot use one from systemd, and give every local client the same name.

#pragma once

#include <sys/socket.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "daemon/event_loop.h"

namespace kcd {

// Either `path`, or `host` and `port`.
struct ListenAddress {
  std::filesystem::path path;
  std::string host;
  std::string port;
};

// "unix:PATH", "unix:///PATH", "/PATH", "HOST:PORT" or "[IPV6]:PORT".
absl::StatusOr<ListenAddress> ParseListenAddress(std::string_view text);

// Connections queue from the moment that a socket is added. For the loop's thread. Destruction
// closes the sockets, and frees their paths for the next daemon.
class Listeners {
 public:
  // Unless `beyond_loopback`, a socket that another host could reach is UNAUTHENTICATED.
  Listeners(EventLoop& loop, bool beyond_loopback);
  ~Listeners();

  // ALREADY_EXISTS if something else listens there. A dead daemon's socket is replaced.
  absl::Status Listen(std::string_view address);

  // Takes over a socket that already listens.
  absl::Status Adopt(UniqueFd socket);

  void StartAccepting(std::function<void(UniqueFd)> on_connection);

  // The addresses in use, with the real port in place of port 0.
  std::vector<std::string> Addresses() const;

 private:
  struct Socket;
  class PathClaim;

  absl::Status ListenUnix(const std::filesystem::path& path);
  absl::Status ListenTcp(const ListenAddress& address);
  absl::Status CheckReach(const sockaddr* address) const;
  void Add(UniqueFd socket);
  void Accept(Socket& socket);

  EventLoop& loop_;
  const bool beyond_loopback_;
  std::vector<std::unique_ptr<Socket>> sockets_;
  std::vector<std::unique_ptr<PathClaim>> claims_;
  std::function<void(UniqueFd)> on_connection_;
};

}  // namespace kcd
