// Single calls to one address. This is all of the client that touches gRPC.

#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"
#include "client/cpp/compiler.h"
#include "kcd/v1/bundle.pb.h"
#include "kcd/v1/service.pb.h"
#include "kcd/v1/tuning.pb.h"

namespace grpc {
class Channel;
}

namespace kcd::client {

// True in the first process that asks, and false in any that is forked from it afterwards. Those
// must make no Channel: gRPC's threads are gone, and its descriptors are still the parent's.
bool MayUseGrpc();

// OK if something accepts connections on this unix socket, and otherwise the system's reason.
absl::Status ProbeSocket(const std::filesystem::path& socket);

// What starts the address of a daemon, or of a balancer, that is reached with mutual TLS.
inline constexpr std::string_view kTlsScheme = "tls:";

// Any thread may use it. A daemon that is missing, or goes away during a call, is UNAVAILABLE.
class Channel {
 public:
  // `address` is unix:PATH, HOST:PORT or tls:HOST:PORT. The last reads the files that
  // KCD_SERVER_CA, KCD_CLIENT_CERT and KCD_CLIENT_KEY name. A new channel has no back-off from
  // earlier failures.
  static absl::StatusOr<std::shared_ptr<Channel>> Connect(const std::string& address,
                                                          const Hooks& hooks);

  Channel(std::string address, std::shared_ptr<grpc::Channel> channel);
  ~Channel();

  const std::string& address() const { return address_; }

  absl::StatusOr<v1::CompileKernelResponse> Compile(const v1::CompileKernelRequest& request,
                                                    const Hooks& hooks) const;
  absl::StatusOr<v1::GetStatusResponse> GetStatus(const Hooks& hooks) const;
  absl::Status Stop(const Hooks& hooks) const;
  absl::StatusOr<v1::GetTraceResponse> GetTrace() const;
  absl::StatusOr<v1::ListCacheResponse> ListCache(const v1::ListCacheRequest& request) const;
  absl::StatusOr<v1::VerifyCacheResponse> VerifyCache() const;
  absl::StatusOr<v1::PruneCacheResponse> PruneCache(const v1::PruneCacheRequest& request) const;
  absl::StatusOr<v1::CompileCandidatesResponse> CompileCandidates(
      const v1::CompileCandidatesRequest& request, const Hooks& hooks) const;
  absl::StatusOr<v1::ListTuningRecordsResponse> ListTuningRecords(const Hooks& hooks) const;
  absl::StatusOr<v1::StoreTuningRecordsResponse> StoreTuningRecords(
      const v1::StoreTuningRecordsRequest& request, const Hooks& hooks) const;
  absl::StatusOr<v1::ListCachedRequestsResponse> ListCachedRequests() const;
  absl::Status ImportArtifacts(const v1::ImportArtifactsRequest& request) const;

 private:
  std::string address_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace kcd::client
