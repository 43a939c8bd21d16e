#include "daemon/listener.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <thread>
#include <utility>

#include "base/locations.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/log.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;
using std::chrono_literals::operator""ms;

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

absl::Status InUse() {
  return absl::AlreadyExistsError(
      "the address is already in use, most likely by another kcd; stop that, or --listen "
      "elsewhere");
}

void SetOption(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

sockaddr_un UnixAddress(const fs::path& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.native().copy(address.sun_path, kMaxSocketPath);
  return address;
}

bool SomeoneListens(const fs::path& path) {
  const UniqueFd probe(socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0));
  const sockaddr_un address = UnixAddress(path);
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
         errno == EAGAIN;
}

bool IsAt(int fd, const fs::path& path) {
  struct stat open{}, named{};
  return fstat(fd, &open) == 0 && stat(path.c_str(), &named) == 0 && open.st_dev == named.st_dev &&
         open.st_ino == named.st_ino;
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

absl::StatusOr<UniqueFd> BindAndListen(const sockaddr* address, socklen_t length) {
  UniqueFd fd(socket(address->sa_family, SOCK_STREAM | kSocketFlags, 0));
  if (!fd) return ErrnoStatus(errno, "cannot make a socket");
  SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR);
  if (bind(fd.get(), address, length) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
    return errno == EADDRINUSE ? InUse() : ErrnoStatus(errno, "cannot listen");
  }
  return fd;
}

}  // namespace

absl::StatusOr<ListenAddress> ParseListenAddress(std::string_view text) {
  if (text.starts_with("unix:") || text.starts_with('/')) {
    if (!text.starts_with('/')) text.remove_prefix(text.starts_with("unix:///") ? 7 : 5);
    if (text.empty()) return InvalidArgument("a path must follow unix:");
    if (text.size() > kMaxSocketPath) {
      return InvalidArgument(
          "the path {} has {} bytes, but a unix socket's holds at most {}; choose a shorter one",
          Quoted(text), text.size(), kMaxSocketPath);
    }
    return ListenAddress{.path = text};
  }
  const size_t colon = text.rfind(':');
  if (colon == text.npos || colon == 0 || !ParseCount(text.substr(colon + 1), 0, 65535).ok()) {
    return InvalidArgument("{} is not an address; write unix:PATH or HOST:PORT", Quoted(text));
  }
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  return ListenAddress{.host = std::string(host), .port = std::string(text.substr(colon + 1))};
}

struct Listeners::Socket {
  Socket(EventLoop& loop, UniqueFd socket) : fd(loop, std::move(socket)), pause(loop) {}

  WatchedFd fd;
  Timer pause;
  bool failing = false;
};

// The right to replace and remove a socket's file: a lock on PATH.lock, which dies with its holder.
class Listeners::PathClaim {
 public:
  static absl::StatusOr<std::unique_ptr<PathClaim>> Take(const fs::path& path) {
    const fs::path lock_path = LockPath(path);
    // A holder that does not listen is about to, or is about to leave.
    for (int attempt = 0; attempt < 200; ++attempt) {
      UniqueFd lock(open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
      if (!lock) return ErrnoStatus(errno, lock_path.native());
      const bool locked = flock(lock.get(), LOCK_EX | LOCK_NB) == 0;
      if (!locked && errno != EWOULDBLOCK) return ErrnoStatus(errno, lock_path.native());
      const bool held = locked && IsAt(lock.get(), lock_path);

      struct stat info{};
      const bool foreign_file = lstat(path.c_str(), &info) == 0 && !S_ISSOCK(info.st_mode);
      if (foreign_file || SomeoneListens(path)) {
        if (held) unlink(lock_path.c_str());
        if (!foreign_file) return InUse();
        return FailedPrecondition("a file that is not a socket is there; choose another path");
      }
      if (held) return std::make_unique<PathClaim>(path, std::move(lock));
      std::this_thread::sleep_for(10ms);
    }
    return InUse();
  }

  PathClaim(fs::path path, UniqueFd lock) : path_(std::move(path)), lock_(std::move(lock)) {}

  ~PathClaim() {
    // If the folder was cleared meanwhile, the files in it now are another daemon's.
    if (!IsAt(lock_.get(), LockPath(path_))) return;
    unlink(path_.c_str());
    unlink(LockPath(path_).c_str());
  }

 private:
  static fs::path LockPath(const fs::path& path) { return path.string() + ".lock"; }

  const fs::path path_;
  const UniqueFd lock_;
};

Listeners::Listeners(EventLoop& loop, bool beyond_loopback)
    : loop_(loop), beyond_loopback_(beyond_loopback) {}
Listeners::~Listeners() = default;

absl::Status Listeners::Listen(std::string_view address) {
  KCD_ASSIGN_OR_RETURN(const ListenAddress parsed, ParseListenAddress(address));
  return At(address, parsed.path.empty() ? ListenTcp(parsed) : ListenUnix(parsed.path));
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
  if (beyond_loopback_ || IsLocal(address)) return absl::OkStatus();
  return absl::UnauthenticatedError(
      "other hosts could call this daemon, and answer for it; give it --tls-cert and "
      "--tls-client-ca, listen on 127.0.0.1, or pass --allow-insecure-tcp if you trust the whole "
      "network");
}

void Listeners::Add(UniqueFd socket) {
  sockets_.push_back(std::make_unique<Socket>(loop_, std::move(socket)));
}

void Listeners::StartAccepting(std::function<void(UniqueFd)> on_connection) {
  on_connection_ = std::move(on_connection);
  for (const auto& socket : sockets_) Accept(*socket);
}

std::vector<std::string> Listeners::Addresses() const {
  std::vector<std::string> addresses;
  for (const auto& socket : sockets_) {
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof storage;
    getsockname(socket->fd.get(), address, &length);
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

absl::Status Listeners::ListenUnix(const fs::path& path) {
  std::error_code reported_below;
  fs::create_directories(path.parent_path(), reported_below);
  KCD_ASSIGN_OR_RETURN(auto claim, PathClaim::Take(path));
  unlink(path.c_str());
  const sockaddr_un address = UnixAddress(path);
  KCD_ASSIGN_OR_RETURN(UniqueFd fd,
                       BindAndListen(reinterpret_cast<const sockaddr*>(&address), sizeof address));
  claims_.push_back(std::move(claim));
  Add(std::move(fd));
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
