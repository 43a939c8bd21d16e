#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "daemon/request/planning_threads.h"
#include "daemon/request/request_planner.h"
#include "daemon/request/response_memo.h"
#include "daemon/schedule/dispatcher.h"
#include "daemon/schedule/queued_bytes.h"
#include "daemon/store/catalog.h"
#include "daemon/store/popular.h"

namespace kcd {

// Takes a CompileKernel call through its steps, from the request's bytes to the response's. Any
// thread may call it.
//
// A request that was answered before is answered again at once, on the caller's thread. Any other
// is planned on a pool's thread, where its modules are looked up. Those that are missing go to the
// dispatcher, after any parts that they are assembled from. The artifact is put together when all
// have come back.
class Builder {
 public:
  struct Parts {
    EventLoop& loop;
    PlanningThreads& threads;
    ResponseMemo memo;
    RequestPlanner planner;
    ModuleCache& modules;
    Catalog& catalog;
    QueuedBytes& queued_bytes;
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

  explicit Builder(const Parts& parts) : parts_(parts) {}

  // The daemon's own calls are `ahead_of_need`: they wait for all others, and count as no use.
  std::shared_ptr<Call> Start(Request request, std::string client, bool ahead_of_need, Done done);

  // Hastens the call's `done`, if it is yet to come.
  void Cancel(const std::shared_ptr<Call>& call);

 private:
  // The steps, in order. Each that gives true has ended the call.
  bool Recall(const Request& request, Call& call);
  absl::Status Plan(Call& call) const;
  void Gather(const std::shared_ptr<Call>& call, ThreadPool& threads);
  bool ServeImported(Call& call);
  void Compile(const std::shared_ptr<Call>& call, const std::vector<int>& missing,
               ThreadPool& threads);
  void CompileInParts(const std::shared_ptr<Call>& call, int module, Job job,
                      const PlannedRequest& planned, ThreadPool& threads);
  void Dispatch(const std::shared_ptr<Call>& call, std::vector<Job> jobs, Dispatcher::Done done);
  void Deliver(const std::shared_ptr<Call>& call, int module, Delivery delivery,
               ThreadPool& threads);
  void Assemble(Call& call);

  void Refuse(Call& call, absl::Status why);
  // `result` is one word, for the metrics and the timeline.
  void End(Call& call, const std::string& result, absl::StatusOr<Blob> response);
  void NoteUse(const Call& call);

  const Parts parts_;
  std::atomic<uint64_t> calls_ = 0;
};

}  // namespace kcd
