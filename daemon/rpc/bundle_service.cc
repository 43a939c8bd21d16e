#include "daemon/rpc/bundle_service.h"

#include "daemon/request/request_check.h"
#include "daemon/rpc/common.h"
#include "daemon/rpc/peer.h"
#include "daemon/runtime/event_loop.h"
#include "kcd/v1/bundle.grpc.pb.h"

namespace kcd {
namespace {

using Generated = v1::BundleService;

// Takes bytes, so that nothing is parsed for a caller that is refused.
class Service final : public Generated::WithRawCallbackMethod_ListCachedRequests<
                          Generated::WithRawCallbackMethod_ImportArtifacts<Generated::Service>> {
 public:
  explicit Service(Catalog& catalog) : catalog_(catalog) {}

  grpc::ServerUnaryReactor* ListCachedRequests(grpc::CallbackServerContext* context,
                                               const grpc::ByteBuffer* request,
                                               grpc::ByteBuffer* response) override {
    return ForOperator<v1::ListCachedRequestsRequest>(
        *context, *request, *response,
        "export its cache, which holds every user's requests; name request files after the "
        "bundle, or call save_artifacts in your program",
        [=, this](const auto&) { return catalog_.List([=] { return context->IsCancelled(); }); });
  }

  grpc::ServerUnaryReactor* ImportArtifacts(grpc::CallbackServerContext* context,
                                            const grpc::ByteBuffer* request,
                                            grpc::ByteBuffer* response) override {
    return ForOperator<v1::ImportArtifactsRequest>(
        *context, *request, *response,
        "import code, which every user then runs; for your own programs, set KCD_BUNDLE to the "
        "bundle's path",
        [this](const auto& asked) -> absl::StatusOr<v1::ImportArtifactsResponse> {
          KCD_RETURN_IF_ERROR(catalog_.Import(asked));
          return v1::ImportArtifactsResponse();
        });
  }

 private:
  // `work` takes a Request, may block, and gives a status or the response.
  template <class Request, class Work>
  grpc::ServerUnaryReactor* ForOperator(grpc::CallbackServerContext& context,
                                        const grpc::ByteBuffer& request, grpc::ByteBuffer& response,
                                        std::string_view what, Work work) {
    grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
    if (const absl::Status allowed = CheckOperator(context.peer(), what); !allowed.ok()) {
      reactor->Finish(ToGrpc(allowed));
      return reactor;
    }
    const auto answer = [&, work]() -> absl::Status {
      if (context.IsCancelled()) return absl::CancelledError();
      Request asked;
      if (!asked.ParseFromString(FromBuffer(request))) {
        return InvalidArgument("the call is not a {}", asked.GetTypeName());
      }
      KCD_RETURN_IF_ERROR(CheckAllKnown(asked));
      KCD_ASSIGN_OR_RETURN(const auto message, work(asked));
      response = ToBuffer(MakeBlob(message.SerializeAsString()));
      return absl::OkStatus();
    };
    thread_.Post([reactor, answer] { reactor->Finish(ToGrpc(answer())); });
    return reactor;
  }

  Catalog& catalog_;
  ThreadPool thread_{1};
};

}  // namespace

std::shared_ptr<grpc::Service> MakeBundleService(Catalog& catalog) {
  return std::make_shared<Service>(catalog);
}

}  // namespace kcd
