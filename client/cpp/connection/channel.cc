// Makes calls on an open channel and waits for them. channel_connect.cc opens the channel.

#include "client/cpp/connection/channel.h"

#include <grpcpp/grpcpp.h>

#include <optional>
#include <thread>

#include "base/awake_clock.h"
#include "base/process_limits.h"
#include "base/text.h"
#include "client/cpp/common/fork_gate.h"
#include "client/cpp/connection/frozen.h"
#include "kcd/v1/bundle.grpc.pb.h"
#include "kcd/v1/service.grpc.pb.h"
#include "kcd/v1/tuning.grpc.pb.h"
#include "proto/support/request_digest.h"

namespace kcd::client {
namespace {

using std::chrono_literals::operator""s;

// The limit of a call that takes as long as its work does. While it waits, the daemon is probed for
// signs of life.
constexpr auto kNoLimit = AwakeClock::Duration::max();
constexpr auto kProbePeriod = 5s;
constexpr auto kSilenceLimit = 20s;

// A balancer hashes the kcd-route header, so requests that share modules meet on one daemon.
void AddRoute(const std::string& address, const v1::CompileKernelRequest& request,
              grpc::ClientContext& context) {
  if (!address.starts_with(kUnixScheme))
    context.AddMetadata("kcd-route", Hex(RequestDigest(request)));
}

absl::Status FromGrpc(const grpc::Status& status) {
  switch (status.error_code()) {
    case grpc::DEADLINE_EXCEEDED:
    // A daemon that stops in a hurry cancels its calls.
    case grpc::CANCELLED:
      return absl::UnavailableError(status.error_message());
    case grpc::UNIMPLEMENTED:
      return absl::UnimplementedError("the server there is not kcd, or is too old for this call");
    default:
      return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }
}

// What gRPC reads and writes until a call has ended. Its address is the call's tag.
template <class Response>
struct Pending {
  template <class Start>
  Pending(const Start& start, grpc::CompletionQueue& queue) : reader(start(&context, &queue)) {
    reader->Finish(&response, &status, this);
  }

  grpc::ClientContext context;
  Response response;
  grpc::Status status;
  std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> reader;
};

auto StatusCall(const std::shared_ptr<grpc::Channel>& channel) {
  return [&channel](grpc::ClientContext* context, grpc::CompletionQueue* queue) {
    return v1::DaemonService::Stub(channel).AsyncGetStatus(context, {}, queue);
  };
}

// False if the queue, which is shut down, still awaits something at `limit`.
bool Drain(grpc::CompletionQueue& queue, std::chrono::system_clock::time_point limit) {
  void* tag = nullptr;
  bool ok = false;
  grpc::CompletionQueue::NextStatus next = grpc::CompletionQueue::GOT_EVENT;
  while (next == grpc::CompletionQueue::GOT_EVENT) next = queue.AsyncNext(&tag, &ok, limit);
  return next == grpc::CompletionQueue::SHUTDOWN;
}

}  // namespace

template <class Response>
struct Channel::Exchange {
  grpc::CompletionQueue queue;
  std::optional<Pending<Response>> call;
  std::optional<Pending<v1::GetStatusResponse>> probe;
};

template <class Response>
absl::Status Channel::Await(Exchange<Response>& exchange, Duration limit,
                            const Hooks& hooks) const {
  AwakeClock clock;
  Duration last_heard{};
  uint64_t answers_seen = probes_answered_;
  while (true) {
    void* tag = nullptr;
    bool ok = false;
    const auto next = [&] { return exchange.queue.AsyncNext(&tag, &ok, NextPoll()); };
    if (AllowingForks(next) == grpc::CompletionQueue::GOT_EVENT) {
      if (tag == &*exchange.call) return absl::OkStatus();
      // Any answer is a sign of life. If the connection has broken, the call ends too.
      exchange.probe.reset();
      ++probes_answered_;
      probing_ = false;
    }
    KCD_RETURN_IF_ERROR(hooks.Poll());
    const Duration now = clock.Read();
    if (const uint64_t answers = probes_answered_;
        std::exchange(answers_seen, answers) != answers) {
      last_heard = now;
    }
    if (now >= limit) {
      return absl::DeadlineExceededError(
          fmt::format("the daemon at {} did not answer in time", Printable(address_)));
    }
    if (now - last_heard >= kSilenceLimit) return NoteFrozen(address_, pid_);
    if (now - last_heard >= kProbePeriod && !probing_.exchange(true)) {
      exchange.probe.emplace(StatusCall(channel_), exchange.queue);
    }
  }
}

template <class Response, class Start>
absl::StatusOr<Response> Channel::Call(const Start& start, Duration limit,
                                       const Hooks& hooks) const {
  const auto exchange = std::make_shared<Exchange<Response>>();
  Pending<Response>& call = exchange->call.emplace(start, exchange->queue);
  const absl::Status waited = Await(*exchange, limit, hooks);
  if (!waited.ok()) call.context.TryCancel();
  if (exchange->probe) {
    exchange->probe->context.TryCancel();
    probing_ = false;
  }
  exchange->queue.Shutdown();
  // A cancelled call does not end while its request is half sent, and a frozen daemon never reads
  // the rest. The exchange must outlive the call, so a thread frees it later, or else it is leaked.
  if (!Drain(exchange->queue, NextPoll())) {
    auto* const kept = new std::shared_ptr(exchange);
    if (CheckRoomForThreads(1).ok()) {
      std::thread([kept] {
        Drain((*kept)->queue, std::chrono::system_clock::time_point::max());
        delete kept;
      }).detach();
    }
  }
  KCD_RETURN_IF_ERROR(waited);
  KCD_RETURN_IF_ERROR(FromGrpc(call.status));
  return std::move(call.response);
}

absl::StatusOr<v1::CompileKernelResponse> Channel::Compile(const v1::CompileKernelRequest& request,
                                                           const Hooks& hooks) const {
  v1::CompileService::Stub stub(channel_);
  return Call<v1::CompileKernelResponse>(
      [&](auto* context, auto* queue) {
        AddRoute(address_, request, *context);
        return stub.AsyncCompileKernel(context, request, queue);
      },
      kNoLimit, hooks);
}

absl::StatusOr<v1::GetStatusResponse> Channel::AskStatus(Duration limit, const Hooks& hooks) const {
  return Call<v1::GetStatusResponse>(StatusCall(channel_), limit, hooks);
}

absl::StatusOr<v1::GetStatusResponse> Channel::GetStatus(const Hooks& hooks) const {
  absl::StatusOr<v1::GetStatusResponse> status = AskStatus(kAnswerLimit, hooks);
  return absl::IsDeadlineExceeded(status.status()) ? NoteFrozen(address_, pid_) : status;
}

absl::Status Channel::Stop(const Hooks& hooks) const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::StopResponse>(
             [&](auto* context, auto* queue) { return stub.AsyncStop(context, {}, queue); },
             kAnswerLimit, hooks)
      .status();
}

absl::StatusOr<v1::GetTraceResponse> Channel::GetTrace() const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::GetTraceResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncGetTrace(context, {}, queue); },
      kAnswerLimit, {});
}

absl::StatusOr<v1::ListCacheResponse> Channel::ListCache(
    const v1::ListCacheRequest& request) const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::ListCacheResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncListCache(context, request, queue); },
      kNoLimit, {});
}

absl::StatusOr<v1::VerifyCacheResponse> Channel::VerifyCache() const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::VerifyCacheResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncVerifyCache(context, {}, queue); },
      kNoLimit, {});
}

absl::StatusOr<v1::PruneCacheResponse> Channel::PruneCache(
    const v1::PruneCacheRequest& request) const {
  v1::DaemonService::Stub stub(channel_);
  return Call<v1::PruneCacheResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncPruneCache(context, request, queue); },
      kNoLimit, {});
}

absl::StatusOr<v1::CompileCandidatesResponse> Channel::CompileCandidates(
    const v1::CompileCandidatesRequest& request, const Hooks& hooks) const {
  v1::TuningService::Stub stub(channel_);
  return Call<v1::CompileCandidatesResponse>(
      [&](auto* context, auto* queue) {
        AddRoute(address_, request.request(), *context);
        return stub.AsyncCompileCandidates(context, request, queue);
      },
      kNoLimit, hooks);
}

absl::StatusOr<v1::ListTuningRecordsResponse> Channel::ListTuningRecords(const Hooks& hooks) const {
  v1::TuningService::Stub stub(channel_);
  return Call<v1::ListTuningRecordsResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncListTuningRecords(context, {}, queue); },
      kAnswerLimit, hooks);
}

absl::StatusOr<v1::StoreTuningRecordsResponse> Channel::StoreTuningRecords(
    const v1::StoreTuningRecordsRequest& request, const Hooks& hooks) const {
  v1::TuningService::Stub stub(channel_);
  return Call<v1::StoreTuningRecordsResponse>(
      [&](auto* context, auto* queue) {
        return stub.AsyncStoreTuningRecords(context, request, queue);
      },
      kAnswerLimit, hooks);
}

absl::StatusOr<v1::ListCachedRequestsResponse> Channel::ListCachedRequests() const {
  v1::BundleService::Stub stub(channel_);
  return Call<v1::ListCachedRequestsResponse>(
      [&](auto* context, auto* queue) { return stub.AsyncListCachedRequests(context, {}, queue); },
      kNoLimit, {});
}

absl::Status Channel::ImportArtifacts(const v1::ImportArtifactsRequest& request) const {
  v1::BundleService::Stub stub(channel_);
  const auto start = [&](auto* context, auto* queue) {
    return stub.AsyncImportArtifacts(context, request, queue);
  };
  return Call<v1::ImportArtifactsResponse>(start, kNoLimit, {}).status();
}

}  // namespace kcd::client
