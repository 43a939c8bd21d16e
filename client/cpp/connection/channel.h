// Single calls to one address. This is all of the client that touches gRPC.

#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"
#include "client/cpp/common/compiler.h"
#include "client/cpp/common/options.h"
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

// What starts the address of a daemon, or of a balancer, that is reached with mutual TLS.
inline constexpr std::string_view kTlsScheme = "tls:";
inline constexpr std::string_view kUnixScheme = "unix:";

// Any thread may use it. A daemon that is missing, or goes away during a call, is UNAVAILABLE. So
// is one that is frozen (frozen.h), which every call notices within 20 s. Make a new channel then.
class Channel {
 public:
  // `address` is unix:PATH, HOST:PORT or tls:HOST:PORT. Only the last needs `tls`.
  static absl::StatusOr<std::shared_ptr<Channel>> Connect(const std::string& address,
                                                          const Hooks& hooks,
                                                          const TlsFiles& tls = {});

  explicit Channel(std::string address) : address_(std::move(address)) {}
  ~Channel();

  const std::string& address() const { return address_; }
  // The daemon's process id, or 0 if that is not known.
  int pid() const { return pid_; }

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
  using Duration = std::chrono::steady_clock::duration;
  template <class Response>
  struct Exchange;

  // How long to wait for a connection, or for a call that needs no work. No limit is given to gRPC
  // as a deadline, because that would keep running while this process is suspended.
  static constexpr std::chrono::seconds kAnswerLimit{10};

  // When to poll the hooks next, on the only clock that gRPC takes.
  static std::chrono::system_clock::time_point NextPoll() {
    return std::chrono::system_clock::now() + Hooks::kPollInterval;
  }

  absl::Status OpenUnix(Duration patience, const Hooks& hooks);
  absl::Status OpenTcp(const TlsFiles& files, Duration patience, const Hooks& hooks);
  absl::Status Ping(Duration patience, const Hooks& hooks);
  absl::StatusOr<v1::GetStatusResponse> AskStatus(Duration limit, const Hooks& hooks) const;

  // `start` takes a context and a queue, and returns the call's reader. Past `limit` the call is
  // DEADLINE_EXCEEDED.
  template <class Response, class Start>
  absl::StatusOr<Response> Call(const Start& start, Duration limit, const Hooks& hooks) const;
  template <class Response>
  absl::Status Await(Exchange<Response>& exchange, Duration limit, const Hooks& hooks) const;

  const std::string address_;
  int pid_ = 0;
  std::shared_ptr<grpc::Channel> channel_;
  // The calls that are waiting share one probe for signs of life.
  mutable std::atomic<bool> probing_ = false;
  mutable std::atomic<uint64_t> probes_answered_ = 0;
};

}  // namespace kcd::client
