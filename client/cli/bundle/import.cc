#include "base/text.h"
#include "client/cli/bundle/commands.h"
#include "client/cpp/bundle/shelf.h"
#include "client/cpp/plan_check.h"
#include "proto/support/artifact_file.h"
#include "proto/support/bundle_file.h"

namespace kcd::cli {
namespace {

constexpr size_t kBatchBytes = size_t{16} << 20;
constexpr int kRecordsInCall = 2048;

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

  for (int first = 0; first < bundle.tuning_records_size(); first += kRecordsInCall) {
    const int last = std::min(first + kRecordsInCall, bundle.tuning_records_size());
    v1::StoreTuningRecordsRequest records;
    records.set_publish(publish);
    for (int i = first; i < last; ++i) {
      // A bundle only adds.
      if (!bundle.tuning_records(i).withdrawn()) *records.add_records() = bundle.tuning_records(i);
    }
    KCD_RETURN_IF_ERROR(daemon.StoreTuningRecords(records, {}).status());
  }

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

}  // namespace

absl::Status ImportBundle(const client::Connection& connection, const ImportOptions& options) {
  const std::string name = Printable(options.file);
  KCD_ASSIGN_OR_RETURN(const v1::Bundle bundle, ReadBundleFile(options.file));
  KCD_RETURN_IF_ERROR(At(name, CheckWhole(bundle, options.trust_host_code)));
  KCD_ASSIGN_OR_RETURN(const auto daemon, connection.Reach());
  KCD_RETURN_IF_ERROR(At(name, Send(*daemon, bundle, options.publish)));
  fmt::print("{}: imported {}\n", name,
             Contents(bundle.entries_size(), bundle.tuning_records_size()));
  return absl::OkStatus();
}

}  // namespace kcd::cli
