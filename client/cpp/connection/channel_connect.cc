// Opens and closes a channel. channel.cc makes the calls.

#include <grpcpp/create_channel_posix.h>
#include <grpcpp/grpcpp.h>
#include <unistd.h>

#include <mutex>
#include <new>
#include <optional>
#include <thread>

#include "base/awake_clock.h"
#include "base/certificates.h"
#include "base/process_limits.h"
#include "base/unix_socket.h"
#include "client/cpp/connection/channel.h"
#include "client/cpp/connection/frozen.h"

namespace kcd::client {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// How long to wait for a connection to a daemon that was frozen lately.
constexpr auto kSecondChanceOnUnix = 250ms;
constexpr auto kSecondChanceOnTcp = 2s;

absl::Status StartGrpc() {
  static std::atomic<bool> started = false;
  if (started) return absl::OkStatus();
  KCD_RETURN_IF_ERROR(CheckRoomForThreads(GrpcThreads()));
  // gRPC is never shut down: starting it again is slow, and stopping it can race with exit.
  static std::once_flag once;
  std::call_once(once, grpc_init);
  started = true;
  return absl::OkStatus();
}

grpc::ChannelArguments CommonArguments() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  return arguments;
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> TlsCredentials(const TlsFiles& files) {
  const auto& [authorities, certificate, key] = files;
  if (authorities.empty() || certificate.empty()) {
    return FailedPrecondition(
        "a tls: address needs KCD_SERVER_CA, the file of the farm's authority, and "
        "KCD_CLIENT_CERT, that of your certificate, with its key there or in KCD_CLIENT_KEY");
  }
  const absl::StatusOr<std::string> roots = ReadTlsAuthorities(authorities);
  const absl::StatusOr<TlsIdentity> own = ReadTlsIdentity(certificate, key);
  if (!roots.ok()) return FailedPrecondition("KCD_SERVER_CA: {}", Message(roots.status()));
  if (!own.ok()) {
    return FailedPrecondition("KCD_CLIENT_CERT{}: {}", key.empty() ? "" : " and KCD_CLIENT_KEY",
                              Message(own.status()));
  }
  return grpc::SslCredentials({*roots, own->key, own->chain});
}

// gRPC gives the reason why a channel failed only in the status of a call, so this makes one.
std::string WhyNoTls(const Channel& failed) {
  const absl::Status status = failed.GetStatus({}).status();
  const std::string_view reason = Message(status);
  if (reason.find("Connection refused") != reason.npos) return "the connection was refused";
  if (reason.find("DNS resolution") != reason.npos) return "there is no such host";
  return fmt::format(
      "{}; the server must speak TLS, have a certificate for that name from KCD_SERVER_CA, and "
      "trust the authority of KCD_CLIENT_CERT",
      reason.substr(0, reason.find(" {")));
}

}  // namespace

bool MayUseGrpc() {
  static std::atomic<pid_t> first = 0;
  pid_t seen = 0;
  return first.compare_exchange_strong(seen, getpid()) || seen == getpid();
}

absl::StatusOr<std::shared_ptr<Channel>> Channel::Connect(const std::string& address,
                                                          const Hooks& hooks, const TlsFiles& tls) {
  auto channel = std::make_shared<Channel>(address);
  const bool local = address.starts_with(kUnixScheme);
  std::optional<int> frozen = RecallFrozen(address);
  if (local) {
    KCD_RETURN_IF_ERROR(channel->OpenUnix(frozen ? kSecondChanceOnUnix : kAnswerLimit, hooks));
    // A new daemon may have taken the frozen one's socket.
    if (frozen && channel->pid_ != 0 && channel->pid_ != *frozen) frozen.reset();
  }
  Duration patience = kAnswerLimit;
  if (frozen) {
    channel->pid_ = *frozen;
    patience = local ? kSecondChanceOnUnix : kSecondChanceOnTcp;
  }
  absl::Status status = local ? absl::OkStatus() : channel->OpenTcp(tls, patience, hooks);
  // A tls: address is not pinged, since behind a balancer another daemon may answer each call.
  if (status.ok() && !address.starts_with(kTlsScheme)) status = channel->Ping(patience, hooks);
  if (absl::IsDeadlineExceeded(status)) {
    // A slow network may miss every short retry, so over TCP the note of a frozen daemon is not
    // renewed, and expires.
    return frozen && !local ? FrozenError(address, *frozen) : NoteFrozen(address, channel->pid_);
  }
  if (frozen && !absl::IsCancelled(status)) ForgetFrozen(address);
  KCD_RETURN_IF_ERROR(status);
  return channel;
}

// gRPC would read the path as a list of URIs, so it gets a socket that is connected already.
absl::Status Channel::OpenUnix(Duration patience, const Hooks& hooks) {
  const std::filesystem::path path = address_.substr(kUnixScheme.size());
  for (AwakeClock clock; clock.Read() < patience; std::this_thread::sleep_for(10ms)) {
    KCD_ASSIGN_OR_RETURN(UnixConnection connection, ConnectUnix(path));
    if (!connection.fd) {
      KCD_RETURN_IF_ERROR(hooks.Poll());
      continue;
    }
    KCD_RETURN_IF_ERROR(StartGrpc());
    // With socket activation the listener is systemd, whose pid says nothing of the daemon.
    pid_ = connection.pid == 1 ? 0 : connection.pid;
    grpc::ChannelArguments arguments = CommonArguments();
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
    channel_ =
        grpc::CreateCustomInsecureChannelFromFd("localhost", connection.fd.Release(), arguments);
    return absl::OkStatus();
  }
  return NoteFrozen(address_, RecallFrozen(address_).value_or(0));
}

absl::Status Channel::OpenTcp(const TlsFiles& files, Duration patience, const Hooks& hooks) {
  KCD_RETURN_IF_ERROR(StartGrpc());
  const bool tls = address_.starts_with(kTlsScheme);
  std::shared_ptr<grpc::ChannelCredentials> credentials = grpc::InsecureChannelCredentials();
  if (tls) {
    KCD_ASSIGN_OR_RETURN(credentials, TlsCredentials(files));
  }
  channel_ = grpc::CreateCustomChannel("dns:///" + address_.substr(tls ? kTlsScheme.size() : 0),
                                       credentials, CommonArguments());
  for (AwakeClock clock; clock.Read() < patience;) {
    const grpc_connectivity_state state = channel_->GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return absl::OkStatus();
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE) {
      return absl::UnavailableError(tls ? WhyNoTls(*this)
                                        : "the connection failed; for TLS, write tls:HOST:PORT");
    }
    channel_->WaitForStateChange(state, NextPoll());
    KCD_RETURN_IF_ERROR(hooks.Poll());
  }
  return absl::DeadlineExceededError("");
}

// The system accepts connections for a daemon that is frozen, so only an answer shows that it runs.
absl::Status Channel::Ping(Duration patience, const Hooks& hooks) {
  const absl::StatusOr<v1::GetStatusResponse> answer = AskStatus(patience, hooks);
  if (answer.ok() && (pid_ == 0 || !address_.starts_with(kUnixScheme))) pid_ = answer->pid();
  const absl::Status& status = answer.status();
  if (absl::IsUnavailable(status)) return absl::UnavailableError("the connection failed");
  return absl::IsDeadlineExceeded(status) || absl::IsCancelled(status) ? status : absl::OkStatus();
}

Channel::~Channel() {
  // Closing the parent's connection could hang this process, and would break that one's calls.
  if (!MayUseGrpc()) new (std::nothrow) std::shared_ptr<grpc::Channel>(std::move(channel_));
}

}  // namespace kcd::client
