#include "client/cpp/channel.h"

#include <grpcpp/grpcpp.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <new>

#include "absl/strings/ascii.h"
#include "base/certificates.h"
#include "base/file.h"
#include "base/locations.h"
#include "kcd/v1/bundle.grpc.pb.h"
#include "kcd/v1/service.grpc.pb.h"
#include "kcd/v1/tuning.grpc.pb.h"
#include "proto/support/request_digest.h"

namespace kcd::client {
namespace {

// gRPC takes deadlines on this clock alone.
using Clock = std::chrono::system_clock;

constexpr std::chrono::seconds kAnswerLimit{10};
// A compile has no deadline, so only a ping shows that the host at the other end has gone.
constexpr int kPingMillis = 20'000;

// gRPC reads its target as a URI, in which a path's ?, # and % would mean something else.
std::string EscapePath(std::string_view path) {
  std::string escaped;
  for (const char c : path) {
    if (absl::ascii_isalnum(c) || c == '/') {
      escaped += c;
    } else {
      escaped += fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return escaped;
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> TlsCredentials() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::filesystem::path(value ? value : "");
  };
  const std::filesystem::path authorities = variable("KCD_SERVER_CA");
  const std::filesystem::path certificate = variable("KCD_CLIENT_CERT");
  if (authorities.empty() || certificate.empty()) {
    return FailedPrecondition(
        "a tls: address needs KCD_SERVER_CA, the file of the farm's authority, and "
        "KCD_CLIENT_CERT, that of your certificate, with its key there or in KCD_CLIENT_KEY");
  }
  const absl::StatusOr<std::string> roots = ReadTlsAuthorities(authorities);
  const std::filesystem::path key = variable("KCD_CLIENT_KEY");
  const absl::StatusOr<TlsIdentity> own = ReadTlsIdentity(certificate, key);
  if (!roots.ok()) return FailedPrecondition("KCD_SERVER_CA: {}", Message(roots.status()));
  if (!own.ok()) {
    return FailedPrecondition("KCD_CLIENT_CERT{}: {}", key.empty() ? "" : " and KCD_CLIENT_KEY",
                              Message(own.status()));
  }
  return grpc::SslCredentials({*roots, own->key, own->chain});
}

// A balancer hashes it, so requests that share modules meet on one daemon.
void AddRoute(const std::string& address, const v1::CompileKernelRequest& request,
              grpc::ClientContext& context) {
  if (!address.starts_with("unix:")) context.AddMetadata("kcd-route", Hex(RequestDigest(request)));
}

// `start` takes a context and a queue, and returns the call's reader.
template <class Response, class Start>
absl::StatusOr<Response> Call(const Start& start, bool limited, const Hooks& hooks) {
  grpc::ClientContext context;
  if (limited) context.set_deadline(Clock::now() + kAnswerLimit);
  grpc::CompletionQueue queue;
  Response response;
  grpc::Status status;
  const auto reader = start(&context, &queue);
  reader->Finish(&response, &status, &response);

  absl::Status interruption;
  void* tag = nullptr;
  bool ok = false;
  const auto next_poll = [&] {
    return hooks.interrupted ? Clock::now() + Hooks::kPollInterval : Clock::time_point::max();
  };
  while (queue.AsyncNext(&tag, &ok, next_poll()) == grpc::CompletionQueue::TIMEOUT) {
    if (interruption.ok()) interruption = hooks.Poll();
    if (!interruption.ok()) context.TryCancel();
  }
  queue.Shutdown();
  while (queue.Next(&tag, &ok)) {
  }

  KCD_RETURN_IF_ERROR(interruption);
  switch (status.error_code()) {
    case grpc::OK:
      return response;
    case grpc::DEADLINE_EXCEEDED:
    // A daemon that stops in a hurry cancels its calls.
    case grpc::CANCELLED:
      return absl::UnavailableError(status.error_message());
    case grpc::UNIMPLEMENTED:
      return absl::UnimplementedError("the server there is not kcd, or is too old for this call");
    default:
      return absl::Status(static_cast<absl::StatusCode>(status.error_code()),
                          status.error_message());
  }
}

// A channel tells why it failed only to a call.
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

absl::Status ProbeSocket(const std::filesystem::path& path) {
  if (path.native().size() > kMaxSocketPath) {
    return InvalidArgument("the socket's path has {} bytes and the limit is {}; use a shorter one",
                           path.native().size(), kMaxSocketPath);
  }
  sockaddr_un address{.sun_family = AF_UNIX};
  std::ranges::copy(path.native(), address.sun_path);
  const UniqueFd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  // EAGAIN is a listener with a full backlog.
  if (fd && (connect(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 ||
             errno == EAGAIN)) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(std::generic_category().message(errno));
}

bool MayUseGrpc() {
  static std::atomic<pid_t> first = 0;
  pid_t seen = 0;
  return first.compare_exchange_strong(seen, getpid()) || seen == getpid();
}

absl::StatusOr<std::shared_ptr<Channel>> Channel::Connect(const std::string& address,
                                                          const Hooks& hooks) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  const bool tls = address.starts_with(kTlsScheme);
  std::string target = "dns:///" + address.substr(tls ? kTlsScheme.size() : 0);
  if (constexpr std::string_view kUnix = "unix:"; address.starts_with(kUnix)) {
    const std::filesystem::path path =
        std::filesystem::path(address.substr(kUnix.size())).lexically_normal();
    KCD_RETURN_IF_ERROR(ProbeSocket(path));
    target = std::string(kUnix) + EscapePath(path.native());
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
  }

  // Starting gRPC again after its last channel has gone is slow, and stopping it can race with
  // exit.
  static std::once_flag started;
  std::call_once(started, grpc_init);
  std::shared_ptr<grpc::ChannelCredentials> credentials = grpc::InsecureChannelCredentials();
  if (tls) {
    KCD_ASSIGN_OR_RETURN(credentials, TlsCredentials());
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMillis);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  auto channel = grpc::CreateCustomChannel(target, credentials, arguments);
  const Clock::time_point limit = Clock::now() + kAnswerLimit;
  while (true) {
    const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return std::make_shared<Channel>(address, std::move(channel));
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE) {
      if (tls) return absl::UnavailableError(WhyNoTls(Channel(address, std::move(channel))));
      return absl::UnavailableError(address.starts_with("unix:")
                                        ? "the connection failed"
                                        : "the connection failed; for TLS, write tls:HOST:PORT");
    }
    if (Clock::now() > limit) return absl::UnavailableError("it does not answer");
    channel->WaitForStateChange(state, Clock::now() + Hooks::kPollInterval);
    KCD_RETURN_IF_ERROR(hooks.Poll());
  }
}

Channel::Channel(std::string address, std::shared_ptr<grpc::Channel> channel)
    : address_(std::move(address)), channel_(std::move(channel)) {}

Channel::~Channel() {
  // Closing the parent's connection could hang this process, and would break that one's calls.
  if (!MayUseGrpc()) new (std::nothrow) std::shared_ptr<grpc::Channel>(std::move(channel_));
}

absl::StatusOr<v1::CompileKernelResponse> Channel::Compile(const v1::CompileKernelRequest& request,
                                                           const Hooks& hooks) const {
  v1::CompileService::Stub stub(channel_);
  return Call<v1::CompileKernelResponse>(
      [&](auto* context, auto* queue) {
        AddRoute(address_, request, *context);
        return stub.AsyncCompileKernel(context, request, queue);
      },
      /*limited=*/false, hooks);
}

absl::StatusOr<v1::GetStatusResponse> Channel::GetStatus(const Hooks& hooks) const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::GetStatusResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncGetStatus(context, {}, queue); },
      /*limited=*/true, hooks);
}

absl::Status Channel::Stop(const Hooks& hooks) const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::StopResponse>(
             [&](auto* context, auto* queue) { return stub.AsyncStop(context, {}, queue); },
             /*limited=*/true, hooks)
      .status();
}

absl::StatusOr<v1::GetTraceResponse> Channel::GetTrace() const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::GetTraceResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncGetTrace(context, {}, queue); },
      /*limited=*/true, {});
}

absl::StatusOr<v1::ListCacheResponse> Channel::ListCache(
    const v1::ListCacheRequest& request) const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::ListCacheResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncListCache(context, request, queue); },
      /*limited=*/false, {});
}

absl::StatusOr<v1::VerifyCacheResponse> Channel::VerifyCache() const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::VerifyCacheResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncVerifyCache(context, {}, queue); },
      /*limited=*/false, {});
}

absl::StatusOr<v1::PruneCacheResponse> Channel::PruneCache(
    const v1::PruneCacheRequest& request) const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::PruneCacheResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncPruneCache(context, request, queue); },
      /*limited=*/false, {});
}

absl::StatusOr<v1::CompileCandidatesResponse> Channel::CompileCandidates(
    const v1::CompileCandidatesRequest& request, const Hooks& hooks) const {
  v1::TuningService::Stub stub(channel_);
  return Call<v1::CompileCandidatesResponse>(
      [&](auto* context, auto* queue) {
        AddRoute(address_, request.request(), *context);
        return stub.AsyncCompileCandidates(context, request, queue);
      },
      /*limited=*/false, hooks);
}

absl::StatusOr<v1::ListTuningRecordsResponse> Channel::ListTuningRecords(const Hooks& hooks) const {
  v1::TuningService::Stub stub(channel_);
  return Call<v1::ListTuningRecordsResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncListTuningRecords(context, {}, queue); },
      /*limited=*/true, hooks);
}

absl::StatusOr<v1::StoreTuningRecordsResponse> Channel::StoreTuningRecords(
    const v1::StoreTuningRecordsRequest& request, const Hooks& hooks) const {
  v1::TuningService::Stub stub(channel_);
  return Call<v1::StoreTuningRecordsResponse>(
      [&](auto* context, auto* queue) {
        return stub.AsyncStoreTuningRecords(context, request, queue);
      },
      /*limited=*/true, hooks);
}

absl::StatusOr<v1::ListCachedRequestsResponse> Channel::ListCachedRequests() const {
  v1::BundleService::Stub stub(channel_);
  return Call<v1::ListCachedRequestsResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncListCachedRequests(context, {}, queue); },
      /*limited=*/false, {});
}

absl::Status Channel::ImportArtifacts(const v1::ImportArtifactsRequest& request) const {
  v1::BundleService::Stub stub(channel_);
  const auto start = [&](auto* context, auto* queue) {
    return stub.AsyncImportArtifacts(context, request, queue);
  };
  return Call<v1::ImportArtifactsResponse>(start, /*limited=*/false, {}).status();
}

}  // namespace kcd::client
