#include <set>
#include <vector>

#include "base/text.h"
#include "client/cli/bundle/commands.h"
#include "client/cpp/bundle/bundle_set.h"
#include "client/cpp/runtime/plan_check.h"
#include "proto/support/artifact_file.h"
#include "proto/support/bundle_file.h"

namespace kcd::cli {
namespace {

constexpr size_t kBatchBytes = size_t{16} << 20;

absl::Status CheckWhole(const v1::Bundle& bundle, bool trust_host_code) {
  KCD_RETURN_IF_ERROR(client::CheckTrusted(bundle, trust_host_code, "pass --trust-host-code"));
  for (const v1::BundleEntry& entry : bundle.entries()) {
    KCD_ASSIGN_OR_RETURN(const v1::Artifact artifact, Unpack(bundle, entry));
    KCD_RETURN_IF_ERROR(client::CheckArtifact(artifact));
  }
  return absl::OkStatus();
}

absl::Status Send(const client::Channel& daemon, const v1::Bundle& bundle, bool publish) {
  // So that a caller who may not import stores no records either.
  v1::ImportArtifactsRequest batch;
  KCD_RETURN_IF_ERROR(daemon.ImportArtifacts(batch));

  v1::StoreTuningRecordsRequest records;
  records.set_publish(publish);
  for (const v1::TuningRecord& record : bundle.tuning_records()) {
    // A bundle only adds.
    if (!record.withdrawn()) *records.add_records() = record;
  }
  // In one call, so that more than the daemon keeps is refused, and pushes none of them out.
  if (!records.records().empty())
    KCD_RETURN_IF_ERROR(daemon.StoreTuningRecords(records, {}).status());

  size_t bytes = 0;
  for (const v1::BundleEntry& entry : bundle.entries()) {
    KCD_ASSIGN_OR_RETURN(const v1::Artifact artifact, Unpack(bundle, entry));
    bytes += (*batch.add_artifacts() = EncodeArtifact(artifact)).size();
    if (bytes < kBatchBytes) continue;
    KCD_RETURN_IF_ERROR(daemon.ImportArtifacts(std::exchange(batch, {})));
    bytes = 0;
  }
  return daemon.ImportArtifacts(batch);
}

// In a cache that is too small, the later artifacts push out the earlier ones.
absl::Status CheckAllStayed(const client::Channel& daemon, const v1::Bundle& bundle) {
  KCD_ASSIGN_OR_RETURN(const auto cached, daemon.ListCachedRequests());
  std::set<std::string> requests;
  for (const auto& request : cached.requests()) requests.insert(request.SerializeAsString());
  std::vector<const v1::CompileKernelRequest*> evicted;
  for (const v1::BundleEntry& entry : bundle.entries()) {
    const v1::CompileKernelRequest& request = entry.artifact().provenance().request();
    if (!requests.contains(request.SerializeAsString())) evicted.push_back(&request);
  }
  if (evicted.empty()) return absl::OkStatus();
  return FailedPrecondition(
      "the daemon's cache has no room for {} of its {} artifacts, such as {}; raise --cache-size",
      evicted.size(), bundle.entries_size(), client::DescribeKernel(*evicted[0]));
}

}  // namespace

absl::Status ImportBundle(const client::Connection& connection, const ImportOptions& options) {
  const std::string name = Printable(options.file);
  KCD_ASSIGN_OR_RETURN(const v1::Bundle bundle, ReadBundleFile(options.file));
  KCD_RETURN_IF_ERROR(At(
      name, CheckWhole(bundle, options.trust_host_code || connection.options().trust_host_code)));
  KCD_ASSIGN_OR_RETURN(const auto daemon, connection.Reach());
  KCD_RETURN_IF_ERROR(At(name, Send(*daemon, bundle, options.publish)));
  KCD_RETURN_IF_ERROR(At(name, CheckAllStayed(*daemon, bundle)));
  fmt::print("{}: imported {}\n", name,
             Contents(bundle.entries_size(), bundle.tuning_records_size()));
  return absl::OkStatus();
}

}  // namespace kcd::cli
