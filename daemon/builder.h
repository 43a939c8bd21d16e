#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "cache/disk_store.h"
#include "daemon/bundle/catalog.h"
#include "daemon/dispatcher.h"
#include "daemon/host_toolchain.h"
#include "daemon/popular.h"
#include "daemon/toolchain.h"
#include "daemon/toolkit_headers.h"

namespace kcd {

// Answers CompileKernel, from the request's bytes to the response's. Any thread may call it.
//
// A request that was answered before is answered again at once, on the caller's thread. Any other
// is planned on a pool's thread, where its modules are looked up. Those that are missing go to the
// dispatcher, and the artifact is put together when all have come back.
class Builder {
 public:
  struct Parts {
    const Settings& settings;
    EventLoop& loop;
    // Large requests have threads of their own, so that they hold up no others.
    ThreadPool& threads;
    ThreadPool& threads_for_large;
    // Holds whole responses as well as modules.
    Store& memory;
    DiskStore& disk;
    Catalog& catalog;
    const Toolchain& toolchain;
    HostToolchain& host_toolchain;
    ToolkitHeaders& headers;
    Dispatcher& dispatcher;
    PopularRequests& popular;
    Timeline& timeline;
    Metrics& metrics;
  };
  // Gets a serialised CompileKernelResponse. Called once, on any thread, perhaps before Start
  // returns. It must not block.
  using Done = std::function<void(absl::StatusOr<Blob>)>;
  // A large request is not even copied on the caller's thread. `read` is called before `done`.
  struct Request {
    size_t bytes;
    std::function<std::string()> read;
    // It comes from the user that the daemon runs as.
    bool from_owner = false;
  };
  struct Call;

  explicit Builder(Parts parts) : parts_(parts) {}

  // The daemon's own calls are `ahead_of_need`: they wait for all others, and count as no use.
  std::shared_ptr<Call> Start(Request request, std::string client, bool ahead_of_need, Done done);

  // Hastens the call's `done`, if it is yet to come.
  void Cancel(const std::shared_ptr<Call>& call);

 private:
  bool Recall(const Request& request, Call& call);
  void PlanAndGather(const std::shared_ptr<Call>& call);
  // Adds `change` to the number of ordinary threads that are planning for the client, and gives
  // that.
  int CountPlanners(const std::string& client, int change);
  absl::Status Plan(Call& call) const;
  absl::Status AdmitSource(Call& call, const v1::CallOptions& options,
                           v1::ModuleInputs& inputs) const;
  void Gather(const std::shared_ptr<Call>& call);
  // Null unless an artifact from a bundle can stand in for the planned one.
  Blob Imported(Call& call);
  absl::Status Charge(Call& call);
  Delivery LookUp(const Digest& key);
  absl::StatusOr<Blob> Assemble(Call& call);
  void End(Call& call, absl::StatusOr<Blob> response);
  void NoteUse(const Call& call);
  ThreadPool& ThreadsFor(const Call& call) const;

  const Parts parts_;
  std::atomic<uint64_t> calls_ = 0;
  std::atomic<uint64_t> charged_bytes_ = 0;
  std::mutex planners_mutex_;
  std::unordered_map<std::string, int> planners_;
};

}  // namespace kcd
