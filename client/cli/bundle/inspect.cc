#include <filesystem>

#include "base/file.h"
#include "base/text.h"
#include "client/cli/bundle/commands.h"
#include "client/cli/support/output.h"
#include "client/cpp/bundle/bundle_set.h"
#include "proto/support/artifact_file.h"
#include "proto/support/bundle_file.h"

namespace kcd::cli {
namespace {

// Files are named by number, since a bundle's own texts could lead anywhere.
absl::Status Dump(const v1::Bundle& bundle, const InspectOptions& options) {
  for (const v1::BundleEntry& entry : bundle.entries()) {
    KCD_RETURN_IF_ERROR(At(Printable(options.file), Unpack(bundle, entry).status()));
  }
  const std::filesystem::path folder = options.dump;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return ErrnoStatus(error.value(), folder.native());
  for (int i = 0; i < bundle.entries_size(); ++i) {
    KCD_ASSIGN_OR_RETURN(const v1::Artifact artifact, Unpack(bundle, bundle.entries(i)));
    KCD_RETURN_IF_ERROR(
        WriteFileAtomically(folder / fmt::format("{}.kcd", i), EncodeArtifact(artifact)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status InspectBundle(const v1::Bundle& bundle, const InspectOptions& options) {
  if (!options.dump.empty()) KCD_RETURN_IF_ERROR(Dump(bundle, options));
  if (options.json) {
    v1::Bundle brief;
    brief.set_digest_version(bundle.digest_version());
    *brief.mutable_entries() = bundle.entries();
    *brief.mutable_tuning_records() = bundle.tuning_records();
    for (v1::BundleEntry& entry : *brief.mutable_entries()) entry.mutable_artifact()->clear_plan();
    fmt::print("{}\n", JsonLine({}, &brief));
    return absl::OkStatus();
  }

  fmt::print("a bundle of {}\n", Contents(bundle.entries_size(), bundle.tuning_records_size()));
  int number = 0;
  for (const v1::BundleEntry& entry : bundle.entries()) {
    const v1::Provenance& made = entry.artifact().provenance();
    const std::string& configuration = made.request().configuration();
    fmt::print("{:>4}  {}\n      {}\n", number++, client::DescribeKernel(made.request()),
               Printable(fmt::format(
                   "for {}, by kcd {} with {} {}{}{}", entry.artifact().target(),
                   made.kcd_version(), made.compiler().name(), made.compiler().version(),
                   configuration.empty() ? "" : ", in the configuration ", configuration)));
  }
  for (const v1::TuningRecord& record : bundle.tuning_records()) {
    fmt::print("{}\n",
               Printable(fmt::format(
                   "tuned on {}: {}: {}", record.device(), record.description(),
                   record.configuration().empty() ? "the default" : record.configuration())));
  }
  return absl::OkStatus();
}

}  // namespace kcd::cli
