#include "daemon/listen/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <optional>
#include <utility>

#include "base/locations.h"
#include "base/private_folder.h"
#include "base/unix_socket.h"
#include "daemon/listen/socket_claim.h"
#include "daemon/runtime/log.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;
using std::chrono_literals::operator""ms;

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;
constexpr auto kClaimPatience = 2000ms;

void SetOption(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

bool IsLocal(const sockaddr* address) {
  if (address->sa_family == AF_INET) {
    return ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr) >> 24 ==
           IN_LOOPBACKNET;
  }
  if (address->sa_family != AF_INET6) return address->sa_family == AF_UNIX;
  const in6_addr& host = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&host) ||
         (IN6_IS_ADDR_V4MAPPED(&host) && host.s6_addr[12] == IN_LOOPBACKNET);
}

// `before_listening` runs when the address is taken, and before anyone can connect.
absl::StatusOr<UniqueFd> BindAndListen(const sockaddr* address, socklen_t length,
                                       const std::function<bool()>& before_listening = nullptr) {
  UniqueFd fd(socket(address->sa_family, SOCK_STREAM | kSocketFlags, 0));
  if (!fd) return ErrnoStatus(errno, "cannot make a socket");
  SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR);
  if (bind(fd.get(), address, length) != 0 || (before_listening && !before_listening()) ||
      listen(fd.get(), SOMAXCONN) != 0) {
    return errno == EADDRINUSE ? AddressInUse() : ErrnoStatus(errno, "cannot listen");
  }
  return fd;
}

bool IsInUserFolder(const fs::path& socket) {
  return socket.parent_path().filename() == UserFolderName() &&
         socket.parent_path() == UserFolder().value_or("");
}

}  // namespace

struct Listeners::Socket {
  Socket(EventLoop& loop, UniqueFd socket) : fd(loop, std::move(socket)), pause(loop) {}

  WatchedFd fd;
  Timer pause;
  bool failing = false;
};

struct Listeners::UnixPath {
  fs::path path;
  bool in_user_folder = false;
  // Both are set while the daemon listens there, and `loss` says why when it does not.
  std::optional<SocketClaim> claim;
  Socket* socket = nullptr;
  absl::Status loss;
};

Listeners::Listeners(EventLoop& loop, Rules rules) : loop_(loop), rules_(rules) {}
Listeners::~Listeners() = default;

absl::Status Listeners::Listen(std::string_view address) {
  KCD_ASSIGN_OR_RETURN(const ListenAddress parsed, ParseListenAddress(address));
  if (parsed.path.empty()) return At(address, ListenTcp(parsed));
  paths_.push_back({.path = parsed.path, .in_user_folder = IsInUserFolder(parsed.path)});
  return At(address, ListenUnix(paths_.back(), kClaimPatience));
}

absl::Status Listeners::Adopt(UniqueFd socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  getsockname(socket.get(), address, &length);
  KCD_RETURN_IF_ERROR(At("a socket from systemd", CheckReach(address)));
  Add(std::move(socket));
  return absl::OkStatus();
}

absl::Status Listeners::CheckReach(const sockaddr* address) const {
  if (rules_.beyond_loopback || IsLocal(address)) return absl::OkStatus();
  return absl::UnauthenticatedError(
      "other hosts could call this daemon, and answer for it; give it --tls-cert and "
      "--tls-client-ca, listen on 127.0.0.1, or pass --allow-insecure-tcp if you trust the whole "
      "network");
}

Listeners::Socket& Listeners::Add(UniqueFd socket) {
  return sockets_.emplace_back(loop_, std::move(socket));
}

void Listeners::StartAccepting(std::function<void(UniqueFd)> on_connection) {
  on_connection_ = std::move(on_connection);
  for (Socket& socket : sockets_) Accept(socket);
}

std::vector<fs::path> Listeners::Repair() {
  std::vector<fs::path> renewed;
  for (UnixPath& place : paths_) {
    const absl::StatusOr<fs::path> folder =
        place.in_user_folder ? UserFolder() : place.path.parent_path();
    const bool moved = folder.ok() && *folder != place.path.parent_path();
    if (place.claim && place.claim->IsIntact() && !moved) continue;

    place.claim.reset();
    sockets_.remove_if([&](const Socket& socket) { return &socket == place.socket; });
    place.socket = nullptr;
    if (moved) place.path = *folder / place.path.filename();
    const absl::Status loss = At("the socket " + place.path.native() + " is lost",
                                 folder.ok() ? ListenUnix(place, {}) : folder.status());
    if (loss.ok()) {
      Accept(*place.socket);
      renewed.push_back(place.path);
    } else if (place.loss.ok()) {
      LogWarning("{}", Message(loss));
    }
    place.loss = loss;
  }
  return renewed;
}

std::vector<absl::Status> Listeners::Losses() const {
  std::vector<absl::Status> losses;
  for (const UnixPath& place : paths_) {
    if (!place.loss.ok()) losses.push_back(place.loss);
  }
  return losses;
}

bool Listeners::AreReplaced() const {
  return sockets_.empty() && std::ranges::all_of(Losses(), absl::IsAlreadyExists);
}

std::vector<std::string> Listeners::Addresses() const {
  std::vector<std::string> addresses;
  for (const Socket& socket : sockets_) {
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof storage;
    getsockname(socket.fd.get(), address, &length);
    if (storage.ss_family == AF_UNIX) {
      addresses.push_back(
          fmt::format("unix:{}", &reinterpret_cast<sockaddr_un*>(address)->sun_path[0]));
      continue;
    }
    std::array<char, NI_MAXHOST> host{};
    std::array<char, NI_MAXSERV> port{};
    getnameinfo(address, length, host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
    addresses.push_back(storage.ss_family == AF_INET6
                            ? fmt::format("[{}]:{}", host.data(), port.data())
                            : fmt::format("{}:{}", host.data(), port.data()));
  }
  return addresses;
}

absl::Status Listeners::ListenUnix(UnixPath& place, std::chrono::milliseconds patience) {
  const fs::path& path = place.path;
  // A folder that cannot be made is reported below.
  if (std::error_code ignored; rules_.shared) {
    fs::create_directories(path.parent_path(), ignored);
  } else {
    MakePrivateFolders(path.parent_path()).IgnoreError();
  }
  KCD_ASSIGN_OR_RETURN(const sockaddr_un address, UnixAddress(path));
  KCD_ASSIGN_OR_RETURN(SocketClaim claim, SocketClaim::Take(path, patience));
  unlink(path.c_str());
  const auto set_mode = [&] {
    return rules_.shared || chmod(path.c_str(), S_IRUSR | S_IWUSR) == 0;
  };
  KCD_ASSIGN_OR_RETURN(UniqueFd fd, BindAndListen(reinterpret_cast<const sockaddr*>(&address),
                                                  sizeof address, set_mode));
  place.claim.emplace(std::move(claim));
  place.socket = &Add(std::move(fd));
  return absl::OkStatus();
}

absl::Status Listeners::ListenTcp(const ListenAddress& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(address.host.c_str(), address.port.c_str(), &hints, &found)) {
    return InvalidArgument("cannot find the host: {}", gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);

  // A name may stand for an address twice, or for one of a family that is switched off.
  std::vector<std::string_view> tried;
  absl::Status failure;
  const size_t before = sockets_.size();
  for (const addrinfo* one = found; one; one = one->ai_next) {
    const std::string_view bytes(reinterpret_cast<const char*>(one->ai_addr), one->ai_addrlen);
    if (std::ranges::count(tried, bytes) > 0) continue;
    tried.push_back(bytes);
    KCD_RETURN_IF_ERROR(CheckReach(one->ai_addr));
    absl::StatusOr<UniqueFd> fd = BindAndListen(one->ai_addr, one->ai_addrlen);
    if (absl::IsAlreadyExists(fd.status())) return fd.status();
    failure.Update(fd.status());
    if (fd.ok()) Add(*std::move(fd));
  }
  return sockets_.size() > before ? absl::OkStatus() : failure;
}

void Listeners::Accept(Socket& socket) {
  UniqueFd connection(accept4(socket.fd.get(), nullptr, nullptr, kSocketFlags));
  const auto again = [this, &socket] { Accept(socket); };
  if (connection) {
    socket.failing = false;
    SetOption(connection.get(), IPPROTO_TCP, TCP_NODELAY);
    SetOption(connection.get(), SOL_SOCKET, SO_KEEPALIVE);
    on_connection_(std::move(connection));
  } else if (const int error = errno; error != EAGAIN && error != EINTR && error != ECONNABORTED) {
    // Out of descriptors, the socket stays readable and the loop would spin.
    if (!std::exchange(socket.failing, true)) {
      LogWarning("{}", Message(ErrnoStatus(error, "cannot accept a connection")));
    }
    socket.pause.Start(100ms, again);
    return;
  }
  socket.fd.WhenReadable(again);
}

}  // namespace kcd
