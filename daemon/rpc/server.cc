#include "daemon/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server_posix.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <utility>

#include "daemon/request/request_check.h"
#include "daemon/rpc/bundle_service.h"
#include "daemon/rpc/common.h"
#include "daemon/rpc/peer.h"
#include "daemon/rpc/tuning_service.h"
#include "kcd/v1/service.grpc.pb.h"

namespace kcd {
namespace {

// Up to here a request that is too long gets kcd's own message. Beyond, gRPC refuses it.
constexpr int kMaxMessageBytes = 4 * kMaxRequestBytes;
// For last answers to leave. An idle client may never acknowledge the end of its connection.
constexpr std::chrono::milliseconds kShutdownGrace{200};
// A client may ping while it waits, which by default gRPC punishes.
constexpr int kShortestPingMillis = 5000;

std::shared_ptr<grpc::ServerCredentials> Credentials(const TlsSettings& tls) {
  grpc::SslServerCredentialsOptions options(
      GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls.client_authorities;
  options.pem_key_cert_pairs = {{tls.identity.key, tls.identity.chain}};
  return grpc::SslServerCredentials(options);
}

// Deletes itself. gRPC calls neither method before the constructor has returned.
class CompileCall final : public grpc::ServerUnaryReactor {
 public:
  CompileCall(Builder& builder, Traffic& traffic, std::string client,
              const grpc::ByteBuffer& request, grpc::ByteBuffer& response)
      : builder_(builder), traffic_(traffic) {
    ++traffic_.in_flight;
    ++traffic_.calls;
    const absl::Status refusal =
        traffic_.draining ? StoppingError() : CheckRequestSize(request.Length());
    if (!refusal.ok()) {
      Finish(ToGrpc(refusal));
      return;
    }
    const bool from_owner = PeerUser(client) == geteuid();
    call_ =
        builder_.Start({request.Length(), [&request] { return FromBuffer(request); }, from_owner},
                       std::move(client), /*ahead_of_need=*/false,
                       [this, &response](const absl::StatusOr<Blob>& result) {
                         if (result.ok()) response = ToBuffer(*result);
                         Finish(ToGrpc(result.status()));
                       });
  }

  // The caller has gone, or its deadline has passed.
  void OnCancel() override {
    if (call_) builder_.Cancel(call_);
  }

  void OnDone() override {
    --traffic_.in_flight;
    delete this;
  }

 private:
  Builder& builder_;
  Traffic& traffic_;
  std::shared_ptr<Builder::Call> call_;
};

// Takes and gives bytes, so that a hit parses and serialises nothing.
class CompileService final
    : public v1::CompileService::WithRawCallbackMethod_CompileKernel<v1::CompileService::Service> {
 public:
  CompileService(Builder& builder, Traffic& traffic) : builder_(builder), traffic_(traffic) {}

  grpc::ServerUnaryReactor* CompileKernel(grpc::CallbackServerContext* context,
                                          const grpc::ByteBuffer* request,
                                          grpc::ByteBuffer* response) override {
    // The peer of a socket that was handed over is its descriptor, so each connection is a client.
    return new CompileCall(builder_, traffic_, context->peer(), *request, *response);
  }

 private:
  Builder& builder_;
  Traffic& traffic_;
};

class DaemonService final : public v1::DaemonService::CallbackService {
 public:
  explicit DaemonService(Server::Control control) : control_(std::move(control)) {}

  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext* context,
                                      const v1::GetStatusRequest* request,
                                      v1::GetStatusResponse* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    if (const absl::Status known = CheckAllKnown(*request); known.ok()) {
      control_.describe(*response, [reactor] { reactor->Finish(grpc::Status::OK); });
    } else {
      reactor->Finish(ToGrpc(known));
    }
    return reactor;
  }

  grpc::ServerUnaryReactor* Stop(grpc::CallbackServerContext* context,
                                 const v1::StopRequest* request, v1::StopResponse*) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    absl::Status allowed = CheckAllKnown(*request);
    allowed.Update(
        CheckOperator(context->peer(),
                      fmt::format("stop it; on its host, SIGTERM to pid {} does too", getpid())));
    reactor->Finish(ToGrpc(allowed.ok() ? control_.stop() : allowed));
    return reactor;
  }

  grpc::ServerUnaryReactor* GetTrace(grpc::CallbackServerContext* context,
                                     const v1::GetTraceRequest* request,
                                     v1::GetTraceResponse* response) override {
    return Defer(tracing_, context, CheckAllKnown(*request), [=, this] {
      control_.timeline.Describe(*response);
      return absl::OkStatus();
    });
  }

  grpc::ServerUnaryReactor* ListCache(grpc::CallbackServerContext* context,
                                      const v1::ListCacheRequest* request,
                                      v1::ListCacheResponse* response) override {
    return Defer(scanning_, context, CheckAllKnown(*request), [=, this] {
      *response = control_.cache.List(*request);
      return absl::OkStatus();
    });
  }

  grpc::ServerUnaryReactor* VerifyCache(grpc::CallbackServerContext* context,
                                        const v1::VerifyCacheRequest* request,
                                        v1::VerifyCacheResponse* response) override {
    absl::Status allowed = CheckAllKnown(*request);
    allowed.Update(CheckOperator(context->peer(), "verify its cache"));
    return Defer(scanning_, context, allowed, [=, this] {
      *response = control_.cache.Verify([context] { return context->IsCancelled(); });
      return absl::OkStatus();
    });
  }

  grpc::ServerUnaryReactor* PruneCache(grpc::CallbackServerContext* context,
                                       const v1::PruneCacheRequest* request,
                                       v1::PruneCacheResponse* response) override {
    absl::Status allowed = CheckAllKnown(*request);
    allowed.Update(CheckOperator(context->peer(), "prune its cache"));
    return Defer(scanning_, context, allowed, [=, this]() -> absl::Status {
      KCD_ASSIGN_OR_RETURN(
          *response, control_.cache.Prune(*request, [context] { return context->IsCancelled(); }));
      return absl::OkStatus();
    });
  }

 private:
  // Ends the call with `refusal`, or else with the result of `work`, which may block.
  static grpc::ServerUnaryReactor* Defer(ThreadPool& thread, grpc::CallbackServerContext* context,
                                         const absl::Status& refusal,
                                         std::function<absl::Status()> work) {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    thread.Post([=, work = std::move(work)] {
      reactor->Finish(ToGrpc(refusal.ok() && !context->IsCancelled() ? work() : refusal));
    });
    return reactor;
  }

  const Server::Control control_;
  ThreadPool tracing_{1};
  ThreadPool scanning_{1};
};

}  // namespace

struct Server::Impl {
  Impl(Builder& builder, Control control)
      : compile(builder, traffic),
        bundles(MakeBundleService(control.catalog)),
        tuning(tuning::MakeService(builder, traffic, control.records)),
        daemon(std::move(control)) {}

  Traffic traffic;
  CompileService compile;
  std::shared_ptr<grpc::Service> bundles;
  std::shared_ptr<grpc::Service> tuning;
  DaemonService daemon;
  std::unique_ptr<grpc::Server> server;
  std::shared_ptr<grpc::Channel> to_self;
  // Null without TLS.
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> tls;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Builder& builder, Control control) {
  const std::optional<TlsSettings>& tls = control.tls;
  auto impl = std::make_unique<Impl>(builder, std::move(control));
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder recipe;
  if (tls) {
    using Kind = grpc::ServerBuilder::experimental_type::ExternalConnectionType;
    impl->tls =
        recipe.experimental().AddExternalConnectionAcceptor(Kind::FROM_FD, Credentials(*tls));
  }
  recipe.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                            kShortestPingMillis);
  impl->server = recipe.SetMaxReceiveMessageSize(kMaxMessageBytes)
                     .RegisterService(&impl->compile)
                     .RegisterService(&impl->daemon)
                     .RegisterService(impl->bundles.get())
                     .RegisterService(impl->tuning.get())
                     .BuildAndStart();
  if (!impl->server) return absl::InternalError("gRPC's server does not start");
  for (const char* name :
       {v1::CompileService::service_full_name(), v1::DaemonService::service_full_name(),
        tuning::kServiceName, kBundleServiceName}) {
    impl->server->GetHealthCheckService()->SetServingStatus(name, true);
  }
  impl->to_self = impl->server->InProcessChannel({});
  return std::unique_ptr<Server>(new Server(std::move(impl)));
}

Server::Server(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Server::~Server() = default;

void Server::AddConnection(UniqueFd connection) {
  int domain = 0;
  socklen_t length = sizeof domain;
  getsockopt(connection.get(), SOL_SOCKET, SO_DOMAIN, &domain, &length);
  if (impl_->tls && domain != AF_UNIX) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
    parameters.fd = connection.Release();
    impl_->tls->HandleNewConnection(&parameters);
  } else {
    grpc::AddInsecureChannelFromFd(impl_->server.get(), connection.Release());
  }
}

uint64_t Server::calls() const { return impl_->traffic.calls; }
uint64_t Server::calls_in_flight() const { return impl_->traffic.in_flight; }

void Server::KeepAwake() {
  struct Check {
    grpc::ClientContext context;
    grpc::ByteBuffer request = ToBuffer(MakeBlob(""));
    grpc::ByteBuffer response;
  };
  const auto check = std::make_shared<Check>();
  grpc::GenericStub(impl_->to_self)
      .UnaryCall(&check->context, "/grpc.health.v1.Health/Check", {}, &check->request,
                 &check->response, [check](const grpc::Status&) {});
}

void Server::BeginDrain() {
  impl_->traffic.draining = true;
  impl_->server->GetHealthCheckService()->Shutdown();
}

void Server::Shutdown() {
  impl_->server->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

}  // namespace kcd
