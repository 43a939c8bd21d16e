#include "client/cpp/connection/connection.h"

#include <algorithm>
#include <charconv>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "base/awake_clock.h"
#include "base/text.h"
#include "base/version.h"
#include "client/cpp/common/message.h"
#include "client/cpp/connection/frozen.h"
#include "client/cpp/connection/own_daemon.h"
#include "client/cpp/connection/relay.h"
#include "proto/support/artifact_file.h"
#include "proto/support/request_file.h"
#include "proto/support/target.h"
#include "proto/support/values.h"

namespace kcd::client {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// How long to wait for a daemon at a given address. One that has never answered is more likely a
// mistake than a restart.
constexpr auto kFirstContactLimit = 1s;
constexpr auto kRestartLimit = 30s;
// A call is sent at least this often, even if one attempt outlasts kRestartLimit. The count is
// bounded because the request itself may be what crashes each daemon.
constexpr int kMinAttempts = 5;
// A TLS connection is kept at least this long, so that an overloaded farm does not also pay for a
// handshake after each call that it refuses.
constexpr auto kShortestTlsConnection = 1s;
// How long the user's own daemon takes every call, once the system's was found frozen.
constexpr auto kSkipFrozenServiceFor = 30s;

// Pauses for longer, the longer something has been failing.
absl::Status BackOff(Clock::duration waited, const Hooks& hooks) {
  const Clock::time_point end = Clock::now() + std::min<Clock::duration>(2ms + waited / 8, 250ms);
  while (Clock::now() < end) {
    KCD_RETURN_IF_ERROR(hooks.Poll());
    std::this_thread::sleep_until(std::min(end, Clock::now() + Hooks::kPollInterval));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> NormalAddress(const std::string& given) {
  // A socket's own name may end in a space.
  std::error_code absent;
  const bool exact =
      std::filesystem::is_socket(given.substr(given.starts_with("unix:") ? 5 : 0), absent);
  std::string address = exact ? given : std::string(absl::StripAsciiWhitespace(given));
  if (address.starts_with('/') || address.starts_with("./")) address.insert(0, "unix:");
  if (address.starts_with("unix:///")) address.erase(5, 2);
  if (address.empty() || (address.starts_with("unix:") && address.size() > 5)) return address;

  if (address.starts_with("tls://")) address.erase(kTlsScheme.size(), 2);
  const size_t host = address.starts_with(kTlsScheme) ? kTlsScheme.size() : 0;
  const size_t colon = address.rfind(':');
  const char* end = address.data() + address.size();
  uint16_t port = 0;
  if (colon == std::string::npos || colon <= host || address.find('/') != std::string::npos ||
      std::from_chars(&address[colon + 1], end, port).ptr != end || port == 0) {
    return InvalidArgument(
        "{} is not a daemon's address; write unix:PATH or HOST:PORT, or tls:HOST:PORT for a farm",
        Quoted(given));
  }
  return address;
}

absl::Status NoDaemonAt(const std::string& address, const absl::Status& reason) {
  if (!absl::IsUnavailable(reason) || IsFrozen(reason)) return reason;
  return absl::UnavailableError(fmt::format(
      "no daemon answers at {} ({}); start kcd there, or leave out --address and KCD_ADDRESS to "
      "use your own",
      Printable(address), Message(reason)));
}

absl::Status CannotStart(const absl::Status& reason) {
  if (absl::IsCancelled(reason) || absl::IsUnavailable(reason)) return reason;
  return absl::UnavailableError(fmt::format("cannot start a daemon: {}", Message(reason)));
}

absl::Status FailureStatus(const v1::CompileFailure& failure) {
  std::string message = failure.message();
  if (!failure.log().empty()) message += "\n" + PrintableLines(failure.log());
  switch (failure.kind()) {
    case v1::CompileFailure::KIND_TIMED_OUT:
      return absl::DeadlineExceededError(message);
    case v1::CompileFailure::KIND_OUT_OF_MEMORY:
      return absl::ResourceExhaustedError(message);
    default:
      return absl::InternalError(message);
  }
}

// Without TLS, anyone on the way to a TCP address can answer for the daemon.
absl::Status CheckTrustedWithHostCode(const Options& options) {
  const std::string& address = options.address;
  if (address.empty() || address.starts_with("unix:") || address.starts_with(kTlsScheme) ||
      options.trust_host_code) {
    return absl::OkStatus();
  }
  return FailedPrecondition(
      "a host kernel is native code, and nothing shows who answers at {}; use a daemon on this "
      "machine or a tls: address, or set KCD_TRUST_HOST_CODE=1 if you trust that one and the "
      "network",
      Printable(address));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Create(Options options) {
  KCD_ASSIGN_OR_RETURN(options.address, NormalAddress(options.address));
  return std::make_shared<Connection>(std::move(options));
}

template <class Connect>
absl::StatusOr<std::shared_ptr<Channel>> Connection::Open(Route& route, const Connect& connect,
                                                          const Hooks& hooks) {
  std::unique_lock lock(route.mutex);
  while (!route.channel && route.connecting.valid()) {
    const auto other = route.connecting;
    // A hook of the connecting thread may itself compile, and must not wait for its own thread.
    const bool nested = route.connector == std::this_thread::get_id();
    lock.unlock();
    if (nested) return connect();
    while (other.wait_for(Hooks::kPollInterval) != std::future_status::ready) {
      KCD_RETURN_IF_ERROR(hooks.Poll());
    }
    // If the connecting thread was interrupted, this thread connects in its place.
    if (!absl::IsCancelled(other.get().status())) return other.get();
    lock.lock();
  }
  if (route.channel) return route.channel;

  std::promise<absl::StatusOr<std::shared_ptr<Channel>>> result;
  route.connecting = result.get_future();
  route.connector = std::this_thread::get_id();
  lock.unlock();
  absl::StatusOr<std::shared_ptr<Channel>> channel = absl::CancelledError();
  const absl::Cleanup tell = [&] {
    const std::scoped_lock again(route.mutex);
    route.connecting = {};
    route.channel = channel.value_or(nullptr);
    route.connected_at = Clock::now();
    if (channel.ok()) route.ever_connected = true;
    result.set_value(channel);
  };
  channel = connect();
  return absl::StatusOr(channel);
}

Connection::Answer Connection::Send(Route& route, const std::shared_ptr<Channel>& channel,
                                    const v1::CompileKernelRequest& request, const Hooks& hooks) {
  Answer answer = channel->Compile(request, hooks);
  if (answer.ok()) last_used_ = &route;
  if (absl::IsUnavailable(answer.status())) {
    const std::scoped_lock lock(route.mutex);
    const bool too_soon = channel->address().starts_with(kTlsScheme) &&
                          Clock::now() - route.connected_at < kShortestTlsConnection;
    if (route.channel == channel && !too_soon) route.channel = nullptr;
  }
  return answer;
}

std::optional<Connection::Answer> Connection::AskSystemService(
    const v1::CompileKernelRequest& request, const Hooks& hooks) {
  if (!options_.address.empty() || options_.system_socket.empty() ||
      Clock::now() < system_.skipped_until.load()) {
    return std::nullopt;
  }
  const auto connect = [&] { return Channel::Connect(SystemAddress(), hooks); };
  bool kept = true;
  const auto ask = [&]() -> Answer {
    const auto opened = Open(
        system_,
        [&] {
          kept = false;
          return connect();
        },
        hooks);
    return opened.ok() ? Send(system_, *opened, request, hooks) : opened.status();
  };
  Answer answer = ask();
  // The service may have restarted since the last call.
  if (kept && absl::IsUnavailable(answer.status()) && !IsFrozen(answer.status())) answer = ask();
  if (IsFrozen(answer.status())) system_.skipped_until = Clock::now() + kSkipFrozenServiceFor;
  if (answer.ok() || absl::IsCancelled(answer.status())) return answer;
  // A service of another version may refuse a request that this version accepts, so only a refusal
  // by the same version is final.
  if (absl::IsInvalidArgument(answer.status())) {
    if (const auto channel = connect(); channel.ok()) {
      const auto status = (*channel)->GetStatus(hooks);
      if (absl::IsCancelled(status.status())) return status.status();
      if (status.ok() && status->kcd_version() == kVersion) return answer;
    }
  }
  return std::nullopt;
}

absl::StatusOr<std::shared_ptr<Channel>> Connection::ConnectMain(const Hooks& hooks) const {
  if (options_.address.empty()) {
    const absl::StatusOr<OwnDaemon> daemon = OwnDaemon::Find(options_);
    auto channel = daemon.ok() ? daemon->Connect(hooks) : daemon.status();
    return channel.ok() ? channel : CannotStart(channel.status());
  }
  // Otherwise silence may be that of a daemon that is restarting, and listens already.
  const bool was_frozen = RecallFrozen(options_.address).has_value();
  AwakeClock clock;
  const Hooks waiting = hooks.Reading(clock);
  while (true) {
    auto channel = Channel::Connect(options_.address, waiting, options_.tls);
    if (!absl::IsUnavailable(channel.status())) return channel;
    if (was_frozen && IsFrozen(channel.status())) return channel;
    const Clock::duration waited = clock.Read();
    if (waited > (main_.ever_connected ? kRestartLimit : kFirstContactLimit)) {
      return NoDaemonAt(options_.address, channel.status());
    }
    KCD_RETURN_IF_ERROR(BackOff(waited, waiting));
  }
}

Connection::Answer Connection::AskUntilAnswered(const v1::CompileKernelRequest& request,
                                                const Hooks& hooks) {
  AwakeClock clock;
  const Hooks waiting = hooks.Reading(clock);
  std::optional<Clock::duration> first_failure;
  int breaks = 0;
  for (int attempt = 1;; ++attempt) {
    if (std::optional<Answer> answer = AskSystemService(request, waiting))
      return *std::move(answer);
    KCD_ASSIGN_OR_RETURN(const auto channel,
                         Open(main_, [&] { return ConnectMain(waiting); }, waiting));
    Answer answer = Send(main_, channel, request, waiting);
    const absl::Status& status = answer.status();
    // A balancer that loses a daemon in the middle of an answer can only break off the stream.
    const bool broken_off = !channel->address().starts_with("unix:") &&
                            (absl::IsInternal(status) || absl::IsUnknown(status)) &&
                            ++breaks < kMinAttempts;
    if (!absl::IsUnavailable(status) && !absl::IsResourceExhausted(status) && !broken_off) {
      return answer;
    }
    first_failure = first_failure.value_or(clock.Read());
    const Clock::duration waited = clock.Read() - *first_failure;
    if (attempt >= kMinAttempts && waited > kRestartLimit) {
      return At(fmt::format("the daemon lost or refused this call {} times", attempt), status);
    }
    KCD_RETURN_IF_ERROR(BackOff(waited, waiting));
  }
}

absl::StatusOr<v1::CompileKernelResponse> Connection::Compile(v1::CompileKernelRequest request,
                                                              const Hooks& hooks) {
  if (request.call().plan_version() == 0) request.mutable_call()->set_plan_version(kPlanVersion);
  // A target that does not parse is sent as it is, since a newer daemon may know it.
  const Target asked = ParseTarget(request.target()).value_or(Target{});
  absl::Status trust = CheckTrustedWithHostCode(options_);
  if (asked.IsHost()) {
    KCD_RETURN_IF_ERROR(trust);
    // Plain "host" is this CPU, and not the daemon's.
    request.set_target(asked.Name());
  }
  if (const size_t bytes = request.ByteSizeLong(); bytes > kMaxRequestFileBytes) {
    return InvalidArgument("the request has {} bytes, and the limit is 64 MiB", bytes);
  }
  KCD_ASSIGN_OR_RETURN(v1::CompileKernelResponse response,
                       MayUseGrpc() ? AskUntilAnswered(request, hooks)
                                    : CompileThroughRelay(options_, request, hooks));
  if (hooks.warn) std::ranges::for_each(response.warnings(), hooks.warn);
  if (response.has_failure()) return FailureStatus(response.failure());
  if (!response.has_artifact()) {
    return FailedPrecondition(
        "the daemon's answer is of a kind that this kcd does not know; upgrade kcd");
  }
  // An untrusted daemon could answer a request for a GPU with native code.
  if (!trust.ok()) {
    KCD_ASSIGN_OR_RETURN(const v1::Artifact artifact, DecodeArtifact(response.artifact()));
    if (ParseTarget(artifact.target()).value_or(Target{}).IsHost()) return trust;
  }
  return response;
}

absl::StatusOr<std::shared_ptr<Channel>> Connection::Running(bool prefer_own) const {
  if (!options_.address.empty()) {
    auto channel = Channel::Connect(options_.address, {}, options_.tls);
    return channel.ok() ? channel : NoDaemonAt(options_.address, channel.status());
  }
  std::vector<std::string> addresses;
  if (!options_.system_socket.empty()) addresses.push_back(SystemAddress());
  if (const auto daemon = OwnDaemon::Find(options_); daemon.ok()) {
    addresses.insert(prefer_own ? addresses.begin() : addresses.end(), daemon->address());
  }
  std::string message = "no daemon is running; one starts with the next compile";
  absl::Status frozen;
  for (const std::string& address : addresses) {
    auto channel = Channel::Connect(address, {});
    if (channel.ok() || absl::IsResourceExhausted(channel.status())) return channel;
    if (IsFrozen(channel.status())) {
      // A command that is meant for the user's own daemon must not reach another.
      if (prefer_own) return channel;
      frozen = channel.status();
    }
    message += fmt::format("\n  tried {}: {}", Printable(address), Message(channel.status()));
  }
  return frozen.ok() ? absl::UnavailableError(message) : frozen;
}

absl::StatusOr<std::shared_ptr<Channel>> Connection::Reach() const {
  auto channel = Running(/*prefer_own=*/false);
  return channel.ok() ? channel : ConnectMain({});
}

std::shared_ptr<Channel> Connection::LastUsed() {
  Route* route = last_used_;
  if (!route) return nullptr;
  const std::scoped_lock lock(route->mutex);
  return route->channel;
}

Compiler CompilerOn(std::shared_ptr<Connection> connection) {
  return [connection = std::move(connection)](const v1::CompileKernelRequest& request,
                                              const Hooks& hooks) -> absl::StatusOr<std::string> {
    KCD_ASSIGN_OR_RETURN(auto response, connection->Compile(request, hooks));
    return std::move(*response.mutable_artifact());
  };
}

}  // namespace kcd::client
