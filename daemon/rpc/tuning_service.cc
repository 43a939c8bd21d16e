#include "daemon/rpc/tuning_service.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/grpcpp.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "daemon/request/request_check.h"
#include "daemon/rpc/peer.h"
#include "kcd/v1/tuning.grpc.pb.h"
#include "kernels/candidates.h"

namespace kcd::tuning {
namespace {

// How long what another host has published may take to arrive.
constexpr std::chrono::seconds kExchangePeriod{30};
// It holds as many records as a table does, each at its longest.
constexpr size_t kMaxSmallRequestBytes = size_t{3} << 20;
constexpr int kPlanningThreads = 2;

// The request inside a CompileCandidatesRequest. It is not parsed along with that, so that it meets
// the limits that CompileKernel's does.
absl::StatusOr<v1::CompileKernelRequest> DecodeInner(std::string_view bytes) {
  constexpr uint32_t kTag = v1::CompileCandidatesRequest::kRequestFieldNumber * 8 + 2;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  uint64_t length = 0;
  if (input.ReadTag() != kTag || !input.ReadVarint64(&length) ||
      length != bytes.size() - input.CurrentPosition()) {
    return InvalidArgument("set `request`, and no other field, in a CompileCandidatesRequest");
  }
  KCD_ASSIGN_OR_RETURN(auto request, DecodeRequest(bytes.substr(input.CurrentPosition())));
  if (request.has_configuration()) {
    return InvalidArgument("configuration: a request that has one is not tuned; leave it out");
  }
  return request;
}

template <class Request>
absl::StatusOr<Request> DecodeSmall(const grpc::ByteBuffer& buffer) {
  Request request;
  if (buffer.Length() > kMaxSmallRequestBytes || !request.ParseFromString(FromBuffer(buffer))) {
    return InvalidArgument("the request is not a {} of at most {} MiB",
                           Request::descriptor()->name(), kMaxSmallRequestBytes >> 20);
  }
  KCD_RETURN_IF_ERROR(CheckAllKnown(request));
  return request;
}

// One CompileCandidates, which is a call to the builder for each candidate.
class CandidatesCall final : public grpc::ServerUnaryReactor,
                             public std::enable_shared_from_this<CandidatesCall> {
 public:
  CandidatesCall(Builder& builder, Traffic& traffic, ThreadPool& threads, std::string peer,
                 grpc::ByteBuffer& response)
      : builder_(builder),
        traffic_(traffic),
        threads_(threads),
        peer_(std::move(peer)),
        response_(response) {}

  void Start(const grpc::ByteBuffer& request) {
    self_ = shared_from_this();
    ++traffic_.in_flight;
    threads_.Post([self = self_, &request] {
      if (const absl::Status begun = self->Begin(request); !begun.ok()) self->Finish(ToGrpc(begun));
    });
  }

  void OnCancel() override {
    const std::scoped_lock lock(mutex_);
    cancelled_ = true;
    for (const auto& call : calls_) builder_.Cancel(call);
  }

  void OnDone() override {
    --traffic_.in_flight;
    self_.reset();
  }

 private:
  absl::Status Begin(const grpc::ByteBuffer& bytes) {
    if (traffic_.draining) return StoppingError();
    KCD_ASSIGN_OR_RETURN(v1::CompileKernelRequest request, DecodeInner(FromBuffer(bytes)));
    KCD_ASSIGN_OR_RETURN(configurations_,
                         ListCandidates(request, [this] { return cancelled_.load(); }));
    const bool from_owner = PeerUser(peer_) == geteuid();
    answers_.resize(configurations_.size());
    unanswered_ = configurations_.size();

    const std::scoped_lock lock(mutex_);
    if (cancelled_) return absl::CancelledError();
    for (size_t i = 0; i < configurations_.size(); ++i) {
      if (i > 0) request.set_configuration(configurations_[i]);
      const Blob text = MakeBlob(request.SerializeAsString());
      // Calls hold this function, and `self_` holds this object until the last has answered.
      const auto done = [this, i](absl::StatusOr<Blob> answer) {
        answers_[i] = std::move(answer);
        if (--unanswered_ == 0)
          threads_.Post([self = self_] { self->Finish(ToGrpc(self->End())); });
      };
      calls_.push_back(builder_.Start({text->size(), [text] { return *text; }, from_owner}, peer_,
                                      /*ahead_of_need=*/false, done));
    }
    return absl::OkStatus();
  }

  absl::Status End() {
    v1::CompileCandidatesResponse response;
    for (size_t i = 0; i < answers_.size(); ++i) {
      // Leaving one out for a passing reason would make a lesser winner last.
      KCD_RETURN_IF_ERROR(answers_[i].status());
      v1::CompileKernelResponse compiled;
      compiled.ParseFromString(**answers_[i]);
      v1::Candidate& candidate = *response.add_candidates();
      candidate.set_configuration(configurations_[i]);
      if (compiled.has_artifact()) {
        candidate.set_artifact(std::move(*compiled.mutable_artifact()));
      } else {
        candidate.set_failure(compiled.failure().message());
      }
    }
    response_ = ToBuffer(MakeBlob(response.SerializeAsString()));
    return absl::OkStatus();
  }

  Builder& builder_;
  Traffic& traffic_;
  ThreadPool& threads_;
  const std::string peer_;
  grpc::ByteBuffer& response_;
  // Until gRPC is done with the call.
  std::shared_ptr<CandidatesCall> self_;

  std::vector<std::string> configurations_;
  std::vector<absl::StatusOr<Blob>> answers_;
  std::atomic<size_t> unanswered_ = 0;

  std::mutex mutex_;
  std::atomic<bool> cancelled_ = false;
  std::vector<std::shared_ptr<Builder::Call>> calls_;
};

using Generated = v1::TuningService;

// Takes bytes, so that each request's size is checked before it is parsed.
class Service final
    : public Generated::WithRawCallbackMethod_CompileCandidates<
          Generated::WithRawCallbackMethod_ListTuningRecords<
              Generated::WithRawCallbackMethod_StoreTuningRecords<Generated::Service>>> {
 public:
  Service(Builder& builder, Traffic& traffic, const RecordStore& store)
      : builder_(builder), traffic_(traffic), store_(store) {
    if (!store.is_shared()) return;
    // First on the thread that lists, so that a new host's first client gets what is published.
    reading_.Post([this] { store_.Exchange(/*write_back=*/false).IgnoreError(); });
    exchanger_ = std::jthread([this](const std::stop_token& stop) { ExchangeRegularly(stop); });
  }

  grpc::ServerUnaryReactor* CompileCandidates(grpc::CallbackServerContext* context,
                                              const grpc::ByteBuffer* request,
                                              grpc::ByteBuffer* response) override {
    const auto call =
        std::make_shared<CandidatesCall>(builder_, traffic_, planning_, context->peer(), *response);
    call->Start(*request);
    return call.get();
  }

  grpc::ServerUnaryReactor* ListTuningRecords(grpc::CallbackServerContext* context,
                                              const grpc::ByteBuffer* request,
                                              grpc::ByteBuffer* response) override {
    return Answer(reading_, *context, *response, [=, this]() -> absl::StatusOr<std::string> {
      KCD_RETURN_IF_ERROR(DecodeSmall<v1::ListTuningRecordsRequest>(*request).status());
      v1::ListTuningRecordsResponse listed;
      KCD_ASSIGN_OR_RETURN(Records records, store_.List(PeerUser(context->peer())));
      for (v1::TuningRecord& record : records) *listed.add_records() = std::move(record);
      return listed.SerializeAsString();
    });
  }

  grpc::ServerUnaryReactor* StoreTuningRecords(grpc::CallbackServerContext* context,
                                               const grpc::ByteBuffer* request,
                                               grpc::ByteBuffer* response) override {
    return Answer(writing_, *context, *response, [=, this]() -> absl::StatusOr<std::string> {
      KCD_ASSIGN_OR_RETURN(const auto asked, DecodeSmall<v1::StoreTuningRecordsRequest>(*request));
      KCD_RETURN_IF_ERROR(StoreFor(context->peer(), asked));
      return v1::StoreTuningRecordsResponse().SerializeAsString();
    });
  }

 private:
  static grpc::ServerUnaryReactor* Answer(ThreadPool& thread, grpc::CallbackServerContext& context,
                                          grpc::ByteBuffer& response,
                                          std::function<absl::StatusOr<std::string>()> work) {
    grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
    thread.Post([reactor, &context, &response, work = std::move(work)] {
      absl::StatusOr<std::string> bytes = context.IsCancelled() ? absl::CancelledError() : work();
      if (bytes.ok()) response = ToBuffer(MakeBlob(std::move(*bytes)));
      reactor->Finish(ToGrpc(bytes.status()));
    });
    return reactor;
  }

  absl::Status StoreFor(const std::string& peer, const v1::StoreTuningRecordsRequest& request) {
    const std::optional<uid_t> user = PeerUser(peer);
    if (!user) {
      return absl::PermissionDeniedError(
          "the daemon knows its users only through a unix socket; tune on its own host, or carry "
          "the results in a bundle");
    }
    if (request.publish()) {
      KCD_RETURN_IF_ERROR(CheckOperator(peer, "publish tuning records; keep them for yourself"));
    }
    if (request.records_size() > kMaxRecords) {
      return InvalidArgument("there are {} records, and the limit is {}", request.records_size(),
                             kMaxRecords);
    }
    for (int i = 0; i < request.records_size(); ++i) {
      KCD_RETURN_IF_ERROR(At(fmt::format("records[{}]", i), CheckRecord(request.records(i))));
    }
    Records records(request.records().begin(), request.records().end());
    return request.publish() ? store_.Publish(std::move(records))
                             : store_.Keep(*user, std::move(records));
  }

  // The remote cache reports its own troubles.
  void ExchangeRegularly(const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any never;
    std::unique_lock lock(mutex);
    while (!never.wait_for(lock, stop, kExchangePeriod, [&] { return stop.stop_requested(); })) {
      store_.Exchange().IgnoreError();
    }
  }

  Builder& builder_;
  Traffic& traffic_;
  const RecordStore& store_;
  ThreadPool planning_{kPlanningThreads};
  // Apart, since every client's first compile waits for a list, and a write can wait for a lock.
  ThreadPool reading_{1};
  ThreadPool writing_{1};
  std::jthread exchanger_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeService(Builder& builder, Traffic& traffic,
                                           const RecordStore& store) {
  return std::make_shared<Service>(builder, traffic, store);
}

}  // namespace kcd::tuning
