// The sockets that clients connect to.
//
// The daemon accepts connections itself and hands them to gRPC. gRPC's own listeners would take
// over a live socket, cannot use one from systemd, and give every local client the same name.

#pragma once

#include <sys/socket.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <list>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "daemon/runtime/event_loop.h"
#include "daemon/settings/listen_address.h"

namespace kcd {

// Connections queue from the moment that a socket is added. For the loop's thread. Destruction
// closes the sockets, and frees their paths for the next daemon.
class Listeners {
 public:
  struct Rules {
    // Otherwise a socket that another host could reach is UNAUTHENTICATED.
    bool beyond_loopback = false;
    // The umask decides who can open a unix socket. Otherwise only this user can.
    bool shared = false;
  };

  Listeners(EventLoop& loop, Rules rules);
  ~Listeners();

  // ALREADY_EXISTS if something else listens there. A dead daemon's socket is replaced.
  absl::Status Listen(std::string_view address);

  // Takes over a socket that already listens.
  absl::Status Adopt(UniqueFd socket);

  void StartAccepting(std::function<void(UniqueFd)> on_connection);

  // Listens anew wherever a socket's file has gone, as it does when a logout clears the runtime
  // folder, and gives those paths. A socket in UserFolder follows that folder. Call it regularly.
  std::vector<std::filesystem::path> Repair();

  // Why each socket that was lost could not be made again.
  std::vector<absl::Status> Losses() const;
  // No socket is left, and other daemons listen where this one did.
  bool AreReplaced() const;

  // The addresses in use, with the real port in place of port 0.
  std::vector<std::string> Addresses() const;

 private:
  struct Socket;
  struct UnixPath;

  absl::Status ListenUnix(UnixPath& place, std::chrono::milliseconds patience);
  absl::Status ListenTcp(const ListenAddress& address);
  absl::Status CheckReach(const sockaddr* address) const;
  Socket& Add(UniqueFd socket);
  void Accept(Socket& socket);

  EventLoop& loop_;
  const Rules rules_;
  std::list<Socket> sockets_;
  std::list<UnixPath> paths_;
  std::function<void(UniqueFd)> on_connection_;
};

}  // namespace kcd
