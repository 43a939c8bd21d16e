#include "daemon/request/builder.h"

#include <utility>

#include "daemon/request/parts.h"
#include "daemon/request/request_check.h"
#include "daemon/request/response.h"

namespace kcd {

// Passes from thread to thread, and belongs to one at a time.
struct Builder::Call {
  Caller caller;
  bool ahead_of_need = false;
  Clock::time_point began = Clock::now();
  Done done;
  // The exception: any thread may set it.
  std::atomic<bool> cancelled = false;

  std::string request;
  Digest response_key{};
  // For the timeline. A response that is recalled has none.
  std::string kind;
  // Jobs point into it and may outlive the call, so it never changes.
  std::shared_ptr<const PlannedRequest> planned;
  uint64_t reserved_bytes = 0;
  // For each module.
  std::vector<Delivery> deliveries;
  // While modules compile, each delivery belongs to its own module's steps.
  std::atomic<size_t> awaited = 0;
};

std::shared_ptr<Builder::Call> Builder::Start(Request request, std::string client,
                                              bool ahead_of_need, Done done) {
  auto call = std::make_shared<Call>();
  call->caller = {.call = ++calls_, .client = std::move(client), .owner = request.from_owner};
  call->ahead_of_need = ahead_of_need;
  call->done = std::move(done);

  if (request.bytes > PlanningThreads::kLargeRequestBytes) {
    parts_.threads.PostLarge([this, call, request = std::move(request)](ThreadPool& threads) {
      if (!Recall(request, *call)) Gather(call, threads);
    });
  } else if (!Recall(request, *call)) {
    parts_.threads.PostSmall(call->caller.client,
                             [this, call](ThreadPool& threads) { Gather(call, threads); });
  }
  return call;
}

void Builder::Cancel(const std::shared_ptr<Call>& call) {
  call->cancelled = true;
  parts_.loop.Post([this, id = call->caller.call] { parts_.dispatcher.Cancel(id); });
}

bool Builder::Recall(const Request& request, Call& call) {
  call.request = request.read();
  call.response_key = ResponseMemo::KeyOf(call.request);
  Blob response = parts_.memo.Recall(call.response_key);
  if (!response) return false;
  NoteUse(call);
  End(call, "memory", std::move(response));
  return true;
}

absl::Status Builder::Plan(Call& call) const {
  call.kind = "request";
  if (call.cancelled) return absl::CancelledError();
  KCD_ASSIGN_OR_RETURN(const v1::CompileKernelRequest request, DecodeRequest(call.request));
  if (const auto* kernel = request.GetDescriptor()->FindFieldByNumber(request.kernel_case())) {
    call.kind = kernel->name();
  }
  KCD_ASSIGN_OR_RETURN(PlannedRequest planned, parts_.planner.Plan(request, call.caller.owner));
  call.caller.background = call.ahead_of_need || planned.options.background();
  call.planned = std::make_shared<const PlannedRequest>(std::move(planned));
  return absl::OkStatus();
}

void Builder::Gather(const std::shared_ptr<Call>& call, ThreadPool& threads) {
  const Clock::time_point began = Clock::now();
  absl::Status status = Plan(*call);
  parts_.timeline.Record("planning", call->kind, began, "");
  if (!status.ok()) {
    Refuse(*call, std::move(status));
    return;
  }
  const PlannedRequest& planned = *call->planned;
  if (!planned.no_compiler.ok()) {
    if (!ServeImported(*call)) Refuse(*call, planned.no_compiler);
    return;
  }

  std::vector<int> missing;
  for (int i = 0; i < planned.artifact.modules_size(); ++i) {
    const ModuleCache::Found found = planned.options.no_cache()
                                         ? ModuleCache::Found{}
                                         : parts_.modules.Find(planned.keys[i], planned.remote);
    call->deliveries.push_back({found.module, found.from});
    if (!found.module) missing.push_back(i);
  }
  if (missing.empty()) {
    Assemble(*call);
  } else if (!ServeImported(*call)) {
    Compile(call, missing, threads);
  }
}

bool Builder::ServeImported(Call& call) {
  const PlannedRequest& planned = *call.planned;
  if (planned.options.no_cache()) return false;
  const auto artifact = parts_.catalog.FindImported(
      planned.artifact, planned.options,
      planned.no_compiler.ok() ? Catalog::Wanted::kSameCode : Catalog::Wanted::kAnyCode);
  if (!artifact) return false;
  End(call, "disk", MakeBlob(ResponseFromImport(planned, *artifact).SerializeAsString()));
  return true;
}

void Builder::Compile(const std::shared_ptr<Call>& call, const std::vector<int>& missing,
                      ThreadPool& threads) {
  const std::shared_ptr<const PlannedRequest> planned = call->planned;
  const absl::StatusOr<uint64_t> reserved =
      parts_.queued_bytes.Reserve(call->request.size() + planned->artifact.ByteSizeLong());
  if (!reserved.ok()) {
    Refuse(*call, reserved.status());
    return;
  }
  call->reserved_bytes = *reserved;

  // From here on the call belongs to other threads.
  call->awaited = missing.size();
  std::vector<Job> plain;
  std::vector<int> plain_modules;
  for (const int module : missing) {
    Job job = parts_.planner.JobFor(planned, module);
    if (job.inputs->assembly().parts().empty()) {
      plain.push_back(std::move(job));
      plain_modules.push_back(module);
    } else {
      CompileInParts(call, module, std::move(job), *planned, threads);
    }
  }
  if (!plain.empty()) {
    Dispatch(call, std::move(plain), [=, this, &threads](std::vector<Delivery> compiled) {
      for (size_t i = 0; i < compiled.size(); ++i) {
        Deliver(call, plain_modules[i], std::move(compiled[i]), threads);
      }
    });
  }
  // A module may be stored even if the call is cancelled, or if another of its modules fails.
  if (!planned->options.no_cache()) parts_.catalog.Note(planned->artifact, planned->keys);
}

void Builder::CompileInParts(const std::shared_ptr<Call>& call, int module, Job job,
                             const PlannedRequest& planned, ThreadPool& threads) {
  const auto parts = std::make_shared<const ModuleParts>(
      std::move(job), planned.artifact.provenance().compiler(), parts_.modules);
  const auto join = [=, this, &threads](const std::vector<Delivery>& compiled) {
    std::variant<Job, Delivery> joined = parts->Join(compiled);
    if (Delivery* failure = std::get_if<Delivery>(&joined)) {
      Deliver(call, module, std::move(*failure), threads);
      return;
    }
    Dispatch(call, {std::get<Job>(std::move(joined))}, [=, this, &threads](auto whole) {
      Deliver(call, module, std::move(whole[0]), threads);
    });
  };
  if (parts->missing().empty()) {
    join({});
    return;
  }
  Dispatch(call, parts->missing(), [join, &threads](std::vector<Delivery> compiled) {
    threads.Post([join, compiled = std::move(compiled)] { join(compiled); });
  });
}

void Builder::Dispatch(const std::shared_ptr<Call>& call, std::vector<Job> jobs,
                       Dispatcher::Done done) {
  parts_.loop.Post([this, call, jobs = std::move(jobs), done = std::move(done)]() mutable {
    if (call->cancelled) {
      done(std::vector(jobs.size(), Delivery{absl::CancelledError()}));
    } else {
      parts_.dispatcher.Compile(std::move(jobs), call->caller, std::move(done));
    }
  });
}

void Builder::Deliver(const std::shared_ptr<Call>& call, int module, Delivery delivery,
                      ThreadPool& threads) {
  call->deliveries[module] = std::move(delivery);
  if (--call->awaited == 0) threads.Post([this, call] { Assemble(*call); });
}

void Builder::Assemble(Call& call) {
  const std::shared_ptr<const PlannedRequest> planned = std::move(call.planned);
  absl::StatusOr<v1::CompileKernelResponse> response = AssembleResponse(*planned, call.deliveries);
  if (!response.ok()) {
    Refuse(call, response.status());
    return;
  }
  const std::string result = response->has_failure() ? "failed" : Word(response->served_from());
  Blob bytes = MakeBlob(response->SerializeAsString());
  if (!response->has_failure() && !planned->options.no_cache()) {
    NoteUse(call);
    parts_.catalog.Note(planned->artifact, planned->keys);
    if (planned->repeatable) {
      response->set_served_from(v1::SERVED_FROM_MEMORY);
      parts_.memo.Keep(call.response_key, MakeBlob(response->SerializeAsString()));
    }
  }
  End(call, result, std::move(bytes));
}

void Builder::Refuse(Call& call, absl::Status why) {
  const char* result = absl::IsCancelled(why) ? "cancelled" : "refused";
  End(call, result, std::move(why));
}

void Builder::End(Call& call, const std::string& result, absl::StatusOr<Blob> response) {
  parts_.queued_bytes.Release(std::exchange(call.reserved_bytes, 0));
  if (!call.ahead_of_need) parts_.metrics.CountCall(result);
  // Recalled responses are so many that they would push all else out.
  if (!call.kind.empty()) {
    parts_.timeline.Record(call.ahead_of_need ? "prefetch" : "calls", call.kind, call.began,
                           result);
  }
  call.done(std::move(response));
}

void Builder::NoteUse(const Call& call) {
  if (!call.ahead_of_need) parts_.popular.NoteUse(call.response_key, call.request);
}

}  // namespace kcd
