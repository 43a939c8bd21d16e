#include "daemon/builder.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <sstream>
#include <utility>

#include "base/text.h"
#include "daemon/request_check.h"
#include "kernels/planner.h"
#include "kernels/source/source.h"
#include "proto/support/artifact_file.h"

namespace kcd {

// Passes from thread to thread, and belongs to one at a time.
struct Builder::Call {
  Caller caller;
  bool large = false;
  bool ahead_of_need = false;
  bool from_owner = false;
  Clock::time_point began = Clock::now();
  Done done;
  // The exception: any thread may set it.
  std::atomic<bool> cancelled = false;

  std::string request;
  Digest response_key{};
  v1::CallOptions options;
  bool no_cache = false;
  // Its modules may be shared through the remote cache.
  bool remote = false;
  // Whether the same bytes will always get the same response, from whomever they come.
  bool repeatable = true;
  // For the metrics and the timeline. A response that is recalled has no `kind`.
  std::string kind;
  std::string result;
  // Jobs point into it and may outlive the call, so it never changes.
  std::shared_ptr<const PlannedKernel> planned;
  // What it adds to charged_bytes_.
  uint64_t charge = 0;
  // For each module.
  std::vector<Digest> keys;
  std::vector<Delivery> deliveries;
};

namespace {

// Up to this size, planning usually takes a few milliseconds.
constexpr size_t kLargeRequestBytes = size_t{16} << 10;
// Since it can take far longer, a client has only this many of the ordinary threads at once.
constexpr int kMostPlannersOfClient = 2;
// Calls that wait for a compile are limited by their number up to this size, and past it by bytes.
constexpr uint64_t kUsualJobBytes = 256 << 10;
// The rest are in the log.
constexpr int kMostWarnings = 100;

// A response is recalled only in the hour in which it was made. Its modules are then looked up
// again, which tells the disk that they are still in use.
Digest ForThisHour(const Digest& key) {
  const auto hour = std::chrono::floor<std::chrono::hours>(Clock::now().time_since_epoch());
  return Sha256().AddField(Hex(key)).AddField(std::to_string(hour.count())).Finish();
}

bool IsCheaper(v1::ServedFrom one, v1::ServedFrom other) {
  constexpr std::array kByCost = {v1::SERVED_FROM_MEMORY, v1::SERVED_FROM_DISK,
                                  v1::SERVED_FROM_REMOTE, v1::SERVED_FROM_JOINED,
                                  v1::SERVED_FROM_COMPILED};
  return std::ranges::find(kByCost, one) < std::ranges::find(kByCost, other);
}

// What a user should know of a compiled module. The front end's remarks on generated code are not
// among that: they stay in the log.
void AddWarnings(const v1::Module& module, bool users_own, v1::CompileKernelResponse& response) {
  for (const v1::KernelResources& kernel : module.kernels()) {
    // A few words, which stay in the L1 cache, are not worth a user's attention.
    if (kernel.spill_store_bytes() <= 128) continue;
    response.add_warnings(fmt::format(
        "the kernel {} spills {} bytes of registers, which slows it; {} may not", kernel.symbol(),
        kernel.spill_store_bytes(), users_own ? "simpler code" : "a simpler expression"));
  }
  std::istringstream log(module.log());
  for (std::string line; response.warnings_size() < kMostWarnings && std::getline(log, line);) {
    if ((users_own && line.find("): warning") != line.npos) || line.starts_with("ptxas warning") ||
        (line.starts_with("ptxas") && line.find("Performance Loss") != line.npos)) {
      response.add_warnings(Printable(line));
    }
  }
}

}  // namespace

std::shared_ptr<Builder::Call> Builder::Start(Request request, std::string client,
                                              bool ahead_of_need, Done done) {
  auto call = std::make_shared<Call>();
  call->large = request.bytes > kLargeRequestBytes;
  call->caller = {.call = ++calls_, .client = std::move(client)};
  call->ahead_of_need = ahead_of_need;
  call->from_owner = request.from_owner;
  call->done = std::move(done);

  if (call->large) {
    parts_.threads_for_large.Post([this, call, request = std::move(request)] {
      if (!Recall(request, *call)) PlanAndGather(call);
    });
  } else if (!Recall(request, *call)) {
    parts_.threads.Post([this, call] {
      const std::string client = call->caller.client;
      if (CountPlanners(client, +1) <= kMostPlannersOfClient) {
        PlanAndGather(call);
      } else {
        call->large = true;
        parts_.threads_for_large.Post([this, call] { PlanAndGather(call); });
      }
      CountPlanners(client, -1);
    });
  }
  return call;
}

int Builder::CountPlanners(const std::string& client, int change) {
  const std::scoped_lock lock(planners_mutex_);
  const int count = planners_[client] += change;
  if (count == 0) planners_.erase(client);
  return count;
}

void Builder::PlanAndGather(const std::shared_ptr<Call>& call) {
  const Clock::time_point began = Clock::now();
  absl::Status status = Plan(*call);
  parts_.timeline.Record("planning", call->kind, began, "");
  if (status.ok()) {
    Gather(call);
  } else {
    End(*call, std::move(status));
  }
}

void Builder::Cancel(const std::shared_ptr<Call>& call) {
  call->cancelled = true;
  parts_.loop.Post([this, id = call->caller.call] { parts_.dispatcher.Cancel(id); });
}

// Equal requests need not have equal bytes, which costs a planning and nothing else. Equal bytes
// are equal requests, call options included.
bool Builder::Recall(const Request& request, Call& call) {
  call.request = request.read();
  call.response_key = Sha256().AddField("response").AddField(call.request).Finish();
  Blob response = parts_.memory.Get(ForThisHour(call.response_key));
  if (!response) return false;
  NoteUse(call);
  call.result = "memory";
  End(call, std::move(response));
  return true;
}

absl::Status Builder::Plan(Call& call) const {
  call.kind = "request";
  if (call.cancelled) return absl::CancelledError();
  KCD_ASSIGN_OR_RETURN(const v1::CompileKernelRequest request, DecodeRequest(call.request));
  const v1::CallOptions& options = request.call();
  if (const auto* kernel = request.GetDescriptor()->FindFieldByNumber(request.kernel_case())) {
    call.kind = kernel->name();
  }
  KCD_ASSIGN_OR_RETURN(PlannedKernel planned, PlanKernel(request));

  const v1::Artifact& artifact = planned.artifact;
  KCD_RETURN_IF_ERROR(CheckPlanVersion(artifact.plan_version(), options));
  KCD_ASSIGN_OR_RETURN(const Target target, ParseTarget(artifact.target()));
  v1::Compiler& compiler = *planned.artifact.mutable_provenance()->mutable_compiler();
  if (target.IsHost()) {
    // Its compiler may be upgraded under a running daemon, which only planning notices.
    call.repeatable = false;
    KCD_ASSIGN_OR_RETURN(compiler, parts_.host_toolchain.Identify(target));
    for (v1::Module& module : *planned.artifact.mutable_modules()) {
      AddOwnOptions(compiler, *module.mutable_inputs());
    }
  } else {
    KCD_RETURN_IF_ERROR(parts_.toolchain.CheckServes(target, options.driver_version()));
    compiler = parts_.toolchain.compiler();
  }

  call.options = options;
  call.no_cache = options.no_cache();
  if (request.has_source()) {
    KCD_RETURN_IF_ERROR(
        AdmitSource(call, options, *planned.artifact.mutable_modules(0)->mutable_inputs()));
  }
  call.remote = !call.no_cache && SharesModules(parts_.settings, target);
  call.caller.background = call.ahead_of_need || options.background();
  call.planned = std::make_shared<const PlannedKernel>(std::move(planned));
  return absl::OkStatus();
}

absl::Status Builder::AdmitSource(Call& call, const v1::CallOptions& options,
                                  v1::ModuleInputs& inputs) const {
  const bool confined = parts_.toolchain.hides_files();
  if (!confined && !call.from_owner && !parts_.settings.allow_unconfined_source) {
    return absl::PermissionDeniedError(
        "this host has no Landlock, so CUDA source could read the daemon's files, and only its own "
        "user may send any; use a daemon of your own, or have this one started with "
        "--allow-unconfined-source");
  }
  if (inputs.ptx()) KCD_RETURN_IF_ERROR(parts_.toolchain.CheckServesPtx(options.driver_version()));
  const source::Reach reach = source::ReachOf(inputs, [&](std::string_view name) {
    // The compiler also looks in its working folder, which is the root.
    std::error_code ignored;
    return !confined && std::filesystem::exists(std::filesystem::path("/") / name, ignored);
  });
  if (reach != source::Reach::kNothing) inputs.set_toolkit_headers(parts_.headers.Fingerprint());
  // No key can stand for all of the host's files.
  call.no_cache |= !confined && reach == source::Reach::kAnyFile;
  call.repeatable = confined && reach == source::Reach::kNothing;
  return absl::OkStatus();
}

void Builder::Gather(const std::shared_ptr<Call>& call) {
  const v1::Artifact& artifact = call->planned->artifact;
  std::vector<Job> jobs;
  for (const v1::Module& module : artifact.modules()) {
    const Digest key =
        ModuleKey(module.inputs(), artifact.target(), artifact.provenance().compiler());
    call->keys.push_back(key);
    call->deliveries.push_back(call->no_cache ? Delivery{} : LookUp(key));
    if (call->deliveries.back().from != v1::SERVED_FROM_UNSPECIFIED) continue;
    jobs.push_back({.key = key,
                    .target = artifact.target(),
                    .inputs = {call->planned, &module.inputs()},
                    .no_cache = call->no_cache,
                    .remote = call->remote,
                    .name = module.name()});
    if (const std::string& headers = module.inputs().toolkit_headers(); !headers.empty()) {
      jobs.back().key_holds = [this, headers] { return parts_.headers.Fingerprint() == headers; };
    }
  }
  if (jobs.empty()) {
    End(*call, Assemble(*call));
    return;
  }
  if (Blob response = Imported(*call)) {
    End(*call, std::move(response));
    return;
  }
  if (absl::Status room = Charge(*call); !room.ok()) {
    End(*call, std::move(room));
    return;
  }

  const auto on_compiled = [this, call](std::vector<Delivery> compiled) {
    auto next = compiled.begin();
    for (Delivery& delivery : call->deliveries) {
      if (delivery.from == v1::SERVED_FROM_UNSPECIFIED) delivery = std::move(*next++);
    }
    ThreadsFor(*call).Post([this, call] { End(*call, Assemble(*call)); });
  };
  parts_.loop.Post([this, call, on_compiled, jobs = std::move(jobs)]() mutable {
    if (call->cancelled) {
      End(*call, absl::CancelledError());
    } else {
      parts_.dispatcher.Compile(std::move(jobs), call->caller, on_compiled);
    }
  });
}

Blob Builder::Imported(Call& call) {
  if (call.no_cache) return nullptr;
  const auto artifact = parts_.catalog.FindImported(call.planned->artifact, call.options);
  if (!artifact) return nullptr;
  v1::CompileKernelResponse response;
  for (const std::string& warning : call.planned->warnings) response.add_warnings(warning);
  response.set_artifact(EncodeArtifact(*artifact));
  response.set_served_from(v1::SERVED_FROM_DISK);
  call.result = Word(v1::SERVED_FROM_DISK);
  return MakeBlob(response.SerializeAsString());
}

absl::Status Builder::Charge(Call& call) {
  const uint64_t bytes = call.request.size() + call.planned->artifact.ByteSizeLong();
  if (bytes <= kUsualJobBytes) return absl::OkStatus();
  call.charge = bytes;
  const uint64_t limit = parts_.settings.max_queue * kUsualJobBytes;
  if (charged_bytes_.fetch_add(bytes) < limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(fmt::format(
      "the large kernels in the queue are at their limit of {} MiB; try again later, or raise "
      "--max-queue",
      limit >> 20));
}

Delivery Builder::LookUp(const Digest& key) {
  if (Blob module = parts_.memory.Get(key)) {
    parts_.disk.NoteUse(key);
    return {std::move(module), v1::SERVED_FROM_MEMORY};
  }
  Blob module = parts_.disk.Get(key);
  if (!module) return {};
  parts_.memory.Put(key, module);
  return {std::move(module), v1::SERVED_FROM_DISK};
}

absl::StatusOr<Blob> Builder::Assemble(Call& call) {
  const std::shared_ptr<const PlannedKernel> planned = std::move(call.planned);
  v1::CompileKernelResponse response;
  for (const std::string& warning : planned->warnings) response.add_warnings(warning);

  v1::Artifact artifact = planned->artifact;
  const bool users_own = artifact.provenance().request().has_source();
  v1::ServedFrom costliest = v1::SERVED_FROM_MEMORY;
  for (int i = 0; i < artifact.modules_size(); ++i) {
    const auto& [outcome, from] = call.deliveries[i];
    if (const auto* status = std::get_if<absl::Status>(&outcome)) return *status;
    if (const auto* failure = std::get_if<v1::CompileFailure>(&outcome)) {
      *response.mutable_failure() = *failure;
      response.set_served_from(from);
      call.result = "failed";
      return MakeBlob(response.SerializeAsString());
    }
    v1::Module& module = *artifact.mutable_modules(i);
    if (!module.MergeFromString(*std::get<Blob>(outcome))) {
      return absl::InternalError("a compiled module does not parse; clear the daemon's cache");
    }
    module.set_key(Hex(call.keys[i]));
    AddWarnings(module, users_own, response);
    if (module.inputs().ptx()) {
      artifact.mutable_provenance()->mutable_compiler()->set_min_driver_version(
          parts_.toolchain.ptx_driver_version());
    }
    costliest = std::max(costliest, from, IsCheaper);
  }
  if (users_own) source::FillInSymbol(artifact);
  response.set_artifact(EncodeArtifact(artifact));

  if (!call.no_cache && call.repeatable) {
    response.set_served_from(v1::SERVED_FROM_MEMORY);
    parts_.memory.Put(ForThisHour(call.response_key), MakeBlob(response.SerializeAsString()));
  }
  if (!call.no_cache) {
    NoteUse(call);
    parts_.catalog.Note(artifact);
  }
  call.result = Word(costliest);
  response.set_served_from(costliest);
  return MakeBlob(response.SerializeAsString());
}

void Builder::End(Call& call, absl::StatusOr<Blob> response) {
  charged_bytes_ -= std::exchange(call.charge, 0);
  if (!response.ok()) call.result = absl::IsCancelled(response.status()) ? "cancelled" : "refused";
  if (!call.ahead_of_need) parts_.metrics.CountCall(call.result);
  // Recalled responses are so many that they would push all else out.
  if (!call.kind.empty()) {
    parts_.timeline.Record(call.ahead_of_need ? "prefetch" : "calls", call.kind, call.began,
                           call.result);
  }
  call.done(std::move(response));
}

void Builder::NoteUse(const Call& call) {
  if (!call.ahead_of_need) parts_.popular.NoteUse(call.response_key, call.request);
}

ThreadPool& Builder::ThreadsFor(const Call& call) const {
  return call.large ? parts_.threads_for_large : parts_.threads;
}

}  // namespace kcd
