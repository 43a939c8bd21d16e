#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "base/file.h"
#include "daemon/request/builder.h"
#include "daemon/store/cache_upkeep.h"
#include "daemon/store/record_store.h"

namespace kcd {

// The services of service.proto, with health checking and reflection. Any thread may call it.
class Server {
 public:
  // The functions are called on gRPC's threads, and must not block.
  struct Control {
    // Fills in the response, then runs the task.
    std::function<void(v1::GetStatusResponse&, Task)> describe;
    std::function<absl::Status()> stop;
    const Timeline& timeline;
    CacheUpkeep& cache;
    Catalog& catalog;
    const std::optional<TlsSettings>& tls;
    const tuning::RecordStore& records;
  };

  static absl::StatusOr<std::unique_ptr<Server>> Start(Builder& builder, Control control);
  ~Server();

  // Serves a connected, non-blocking socket: with TLS if there is any, unless it is a unix socket.
  void AddConnection(UniqueFd connection);

  // CompileKernel calls: all so far, and those whose answer has not yet been sent.
  uint64_t calls() const;
  uint64_t calls_in_flight() const;

  // Call this more than once a second. In gRPC 1.51 a callback thread that has had no event for a
  // second sleeps for 100 ms, and a call that comes while all of them sleep waits for that.
  void KeepAwake();

  // Fails health checks, and answers new compiles with UNAVAILABLE.
  void BeginDrain();

  // Closes the connections, and blocks until every call has ended.
  void Shutdown();

 private:
  struct Impl;
  explicit Server(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace kcd
