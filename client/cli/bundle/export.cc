#include <algorithm>
#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>
#include <ranges>
#include <set>
#include <thread>

#include "base/file.h"
#include "base/text.h"
#include "client/cli/bundle/commands.h"
#include "client/cli/support/output.h"
#include "client/cpp/bundle/bundle_set.h"
#include "client/cpp/runtime/kernel.h"
#include "client/cpp/runtime/plan_check.h"
#include "proto/support/artifact_file.h"
#include "proto/support/bundle_file.h"
#include "proto/support/kind.h"
#include "proto/support/request_file.h"
#include "proto/support/target.h"

namespace kcd::cli {
namespace {

namespace fs = std::filesystem;
using Request = v1::CompileKernelRequest;

// Enough to keep the workers of a large host busy.
constexpr size_t kCallsInFlight = 64;

struct Job {
  Request request;
  // For messages.
  std::string place;
  // If not, --partial can leave it out when it does not compile. A cache may hold what only an
  // earlier compiler could make, and a later kcd may refuse a configuration.
  bool required = true;
};

class Exporter {
 public:
  Exporter(client::Connection& connection, std::vector<Target> targets)
      : connection_(connection), targets_(std::move(targets)) {}

  absl::Status AddCache() {
    KCD_ASSIGN_OR_RETURN(const auto daemon, connection_.Reach());
    KCD_ASSIGN_OR_RETURN(const auto cached, daemon->ListCachedRequests());
    KCD_ASSIGN_OR_RETURN(const auto tuned, daemon->ListTuningRecords({}));
    // The first of two counts, so it is added last.
    for (const v1::TuningRecord& record : std::views::reverse(tuned.records())) writer_.Add(record);
    for (const Request& request : cached.requests()) {
      const Job job = {request, "the cache", /*required=*/false};
      if (!Rebuild(job)) Queue(job);
    }
    for (const std::string& module : cached.modules_without_request()) {
      left_out_.insert(fmt::format("the cache: module {} has lost its request", Printable(module)));
    }
    return absl::OkStatus();
  }

  absl::Status AddFile(const fs::path& path) {
    const std::string place = Printable(path.native());
    KCD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kMaxBundleBytes));
    if (LooksLikeBundle(bytes) || path.extension() == ".kcdb") {
      return At(place, AddBundle(bytes, place));
    }
    if (LooksLikeArtifact(bytes) || path.extension() == ".kcd") {
      return At(place, AddArtifact(DecodeArtifact(bytes), place));
    }
    absl::StatusOr<Request> request = ParseRequest(bytes, path);
    KCD_RETURN_IF_ERROR(At(place, request.status()));
    return At(place, AddRequest({*std::move(request), place}));
  }

  absl::StatusOr<const BundleWriter*> Finish() {
    std::vector<const Job*> jobs;
    jobs.reserve(jobs_.size());
    for (const auto& [key, job] : jobs_) jobs.push_back(&job);
    std::atomic<size_t> next = 0;
    {
      std::vector<std::jthread> threads(std::min(jobs.size(), kCallsInFlight));
      for (std::jthread& thread : threads) {
        thread = std::jthread([&] {
          for (size_t i = 0; (i = next++) < jobs.size();) {
            if (!Run(*jobs[i])) next = jobs.size();
          }
        });
      }
    }
    KCD_RETURN_IF_ERROR(failure_);
    return &writer_;
  }

  // After Finish: each kernel that the bundle lacks, and why.
  const std::set<std::string>& left_out() const { return left_out_; }

 private:
  absl::Status AddBundle(std::string_view bytes, const std::string& place) {
    KCD_ASSIGN_OR_RETURN(const v1::Bundle bundle, DecodeBundle(bytes));
    for (const v1::TuningRecord& record : bundle.tuning_records()) writer_.Add(record);
    for (const v1::BundleEntry& entry : bundle.entries()) {
      KCD_RETURN_IF_ERROR(AddArtifact(Unpack(bundle, entry), place));
    }
    return absl::OkStatus();
  }

  absl::Status AddArtifact(absl::StatusOr<v1::Artifact> artifact, const std::string& place) {
    KCD_RETURN_IF_ERROR(artifact.status());
    KCD_RETURN_IF_ERROR(client::CheckArtifact(*artifact));
    if (Rebuild({artifact->provenance().request(), place})) {
      return absl::OkStatus();
    }
    return writer_.Add(*std::move(artifact));
  }

  absl::Status AddRequest(Job job) {
    if (targets_.empty()) {
      if (const absl::Status aimed = client::FillInTarget(job.request); !aimed.ok()) {
        return InvalidArgument("{}, or pass --target", Message(aimed));
      }
      Queue(job);
    }
    const bool has_host_form = TraitsOf(job.request).runs_on_host;
    const bool only_hosts = std::ranges::all_of(targets_, &Target::IsHost);
    for (const Target& target : targets_) {
      // If no target suits, the daemon says why.
      if (target.IsHost() && !has_host_form && !only_hosts) continue;
      job.request.set_target(target.Name());
      Queue(job);
    }
    return absl::OkStatus();
  }

  // Queues a kernel that was compiled before for each --target of its kind, GPU or CPU, if any.
  bool Rebuild(const Job& job) {
    const Target own = ParseTarget(job.request.target()).value_or(Target{});
    bool any = false;
    for (const Target& target : targets_) {
      if (target.IsHost() != own.IsHost()) continue;
      any = true;
      Job moved = job;
      moved.request.set_target(target.Name());
      if (!job.request.configuration().empty()) {
        // It belongs to one target.
        if (target == own) Queue({moved.request, job.place, /*required=*/false});
        moved.request.clear_configuration();
      }
      Queue(moved);
    }
    return any;
  }

  void Queue(const Job& job) {
    Job& queued = jobs_.try_emplace(job.request.SerializeAsString(), job).first->second;
    queued.required |= job.required;
  }

  // On any thread. False if the export has failed.
  bool Run(const Job& job) {
    Request request = job.request;
    request.mutable_call()->set_background(true);
    const auto response = connection_.Compile(std::move(request), {});
    absl::StatusOr<v1::Artifact> artifact =
        response.ok() ? client::DecodeAndCheck(response->artifact()) : response.status();

    const std::scoped_lock lock(mutex_);
    const absl::Status status =
        artifact.ok() ? writer_.Add(*std::move(artifact)) : artifact.status();
    const std::string place = fmt::format("{}, for {}", job.place, Printable(job.request.target()));
    if (absl::IsUnavailable(status)) {
      failure_.Update(status);
    } else if (job.required) {
      failure_.Update(At(place, status));
    } else if (!status.ok()) {
      left_out_.insert(
          fmt::format("{}: {}: {}", place, client::DescribeKernel(job.request), Message(status)));
    }
    return failure_.ok();
  }

  client::Connection& connection_;
  const std::vector<Target> targets_;
  // By the request's bytes.
  std::map<std::string, Job> jobs_;

  std::mutex mutex_;
  BundleWriter writer_;
  std::set<std::string> left_out_;
  absl::Status failure_;
};

// The likely slip is to leave the bundle's name out, before a list of files.
absl::Status CheckMayReplace(const fs::path& file) {
  if (!HasRequestExtension(file) && file.extension() != ".cu" &&
      !(file.extension() == ".kcd" && fs::is_regular_file(file) &&
        LooksLikeArtifact(ReadFile(file, kMaxBundleBytes).value_or("")))) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "the bundle would be written to {}; name it first, as in `kcdctl bundle export model.kcdb "
      "{}`",
      Printable(file.native()), Printable(file.native()));
}

}  // namespace

absl::Status ExportBundle(client::Connection& connection, const ExportOptions& options) {
  KCD_RETURN_IF_ERROR(CheckMayReplace(options.file));
  std::vector<Target> targets;
  for (const std::string& text : options.targets) {
    const absl::StatusOr<Target> target = ParseTarget(text);
    KCD_RETURN_IF_ERROR(At("--target", target.status()));
    targets.push_back(*target);
  }
  Exporter exporter(connection, std::move(targets));
  if (options.inputs.empty()) KCD_RETURN_IF_ERROR(exporter.AddCache());
  for (const std::string& input : options.inputs) KCD_RETURN_IF_ERROR(exporter.AddFile(input));
  KCD_ASSIGN_OR_RETURN(const BundleWriter* writer, exporter.Finish());
  for (const std::string& kernel : exporter.left_out()) Complain(absl::NotFoundError(kernel));
  if (const size_t count = exporter.left_out().size(); count > 0 && !options.partial) {
    return FailedPrecondition(
        "{} would lack {} of the kernels, and was not written; pass --partial to "
        "do without them, or run `kcdctl cache prune --max-size 0` and compile again",
        Printable(options.file), count);
  }
  if (writer->artifacts() + writer->tuning_records() == 0) {
    return FailedPrecondition(
        "there is no kernel to export; compile some first, or name request files after the bundle");
  }
  KCD_ASSIGN_OR_RETURN(const std::string bytes, writer->Encode());
  KCD_RETURN_IF_ERROR(WriteFileAtomically(options.file, bytes));
  fmt::print(options.file == "/dev/stdout" ? stderr : stdout, "{}: {} ({})\n",
             Printable(options.file), Contents(writer->artifacts(), writer->tuning_records()),
             FormatBytes(bytes.size()));
  return absl::OkStatus();
}

}  // namespace kcd::cli
