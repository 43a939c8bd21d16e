#include "client/cpp/bundle/layer.h"

#include <mutex>

#include "base/file.h"
#include "base/text.h"
#include "client/cpp/bundle/bundle_set.h"
#include "client/cpp/bundle/used_artifacts.h"
#include "client/cpp/tuning/records.h"
#include "proto/support/bundle_file.h"

namespace kcd::client {
namespace {

namespace fs = std::filesystem;
using Request = v1::CompileKernelRequest;

// Where the process's kernels come from.
struct Sources {
  BundleSet bundles;
  bool only = false;
};

struct BundleState {
  // Held only to copy or change the other members, and never across a wait.
  std::mutex mutex;
  bool named_bundles_loaded = false;
  Sources sources;
  UsedArtifacts used;
};

BundleState& ProcessBundles() {
  static auto* const process = new BundleState;
  return *process;
}

struct NamedBundle {
  std::string name;
  v1::Bundle bundle;
};

absl::StatusOr<NamedBundle> Read(const fs::path& path, bool trusted, std::string_view how) {
  KCD_ASSIGN_OR_RETURN(v1::Bundle bundle, ReadBundleFile(path));
  KCD_RETURN_IF_ERROR(At(Printable(path.native()), CheckTrusted(bundle, trusted, how)));
  std::error_code ignored;
  return NamedBundle{fs::absolute(path, ignored), std::move(bundle)};
}

void AddToProcess(std::vector<NamedBundle> bundles, bool only) {
  for (const NamedBundle& each : bundles) {
    const auto& records = each.bundle.tuning_records();
    AddTuningRecords({records.begin(), records.end()}, Origin::kBundle);
  }
  BundleState& process = ProcessBundles();
  const std::scoped_lock lock(process.mutex);
  for (NamedBundle& each : bundles) {
    process.sources.bundles.Add(std::move(each.name), std::move(each.bundle));
  }
  process.sources.only |= only;
}

// Loads the options' bundles once for the process. After a failure the next call tries again.
// Threads that race load the same bundles, harmlessly.
absl::Status LoadNamedBundles(const Options& options) {
  BundleState& process = ProcessBundles();
  if (const std::scoped_lock lock(process.mutex); process.named_bundles_loaded)
    return absl::OkStatus();
  KCD_ASSIGN_OR_RETURN(const BundleOptions named, options.bundles);
  std::vector<NamedBundle> bundles;
  for (const std::string& path : named.paths) {
    absl::StatusOr<NamedBundle> bundle = Read(path, options.trust_host_code, "");
    KCD_RETURN_IF_ERROR(At("KCD_BUNDLE", bundle.status()));
    bundles.push_back(*std::move(bundle));
  }
  AddToProcess(std::move(bundles), named.only);
  const std::scoped_lock lock(process.mutex);
  process.named_bundles_loaded = true;
  return absl::OkStatus();
}

absl::StatusOr<std::string> Fetch(const Compiler& daemon, const Options& options,
                                  const Request& request, const Hooks& hooks) {
  KCD_RETURN_IF_ERROR(LoadNamedBundles(options));
  std::unique_lock lock(ProcessBundles().mutex);
  const auto [bundles, only] = ProcessBundles().sources;
  lock.unlock();
  if (bundles.empty() && only) {
    return absl::NotFoundError(
        "KCD_BUNDLE_ONLY is 1, but no bundle is loaded; name one in KCD_BUNDLE");
  }
  // `no_cache` bypasses the bundles, unless they are all that the process may use.
  if (bundles.empty() || (request.call().no_cache() && !only)) return daemon(request, hooks);

  absl::StatusOr<std::string> found = bundles.Find(request);
  if (!absl::IsNotFound(found.status())) return found;
  std::string why = "this process runs from its bundles alone";
  if (!only) {
    absl::StatusOr<std::string> compiled = daemon(request, hooks);
    if (!absl::IsUnavailable(compiled.status())) return compiled;
    why = Message(compiled.status());
  }
  return absl::NotFoundError(fmt::format(
      "{}\n  {}\nRun the program on such inputs before it saves its artifacts, or add the target "
      "with `kcdctl bundle export`.",
      Message(found.status()), why));
}

}  // namespace

Compiler WithBundles(Compiler inner, const Options& options) {
  auto fetch = std::make_shared<const Compiler>(std::bind_front(Fetch, std::move(inner), options));
  return [fetch](const Request& request, const Hooks& hooks) -> absl::StatusOr<std::string> {
    KCD_ASSIGN_OR_RETURN(std::string artifact, (*fetch)(request, hooks));
    const std::scoped_lock lock(ProcessBundles().mutex);
    ProcessBundles().used.Note(request, artifact, fetch);
    return artifact;
  };
}

absl::StatusOr<bool> RunsFromBundlesAlone(const Options& options) {
  KCD_RETURN_IF_ERROR(LoadNamedBundles(options));
  const std::scoped_lock lock(ProcessBundles().mutex);
  return ProcessBundles().sources.only;
}

absl::StatusOr<size_t> LoadArtifacts(const fs::path& path, const LoadOptions& options) {
  std::vector<NamedBundle> bundles;
  KCD_ASSIGN_OR_RETURN(bundles.emplace_back(),
                       Read(path, options.trust_host_code, "load it with `trust_host_code`"));
  const size_t artifacts = bundles[0].bundle.entries_size();
  AddToProcess(std::move(bundles), options.only);
  return artifacts;
}

absl::StatusOr<size_t> SaveArtifacts(const fs::path& path, const Hooks& hooks) {
  std::unique_lock lock(ProcessBundles().mutex);
  const UsedArtifacts used = ProcessBundles().used;
  lock.unlock();

  BundleWriter writer;
  for (const v1::TuningRecord& record : UsedTuningRecords()) writer.Add(record);
  KCD_RETURN_IF_ERROR(
      used.ForEach(hooks, [&](v1::Artifact artifact) { return writer.Add(std::move(artifact)); }));
  if (writer.artifacts() == 0) {
    return FailedPrecondition(
        "this process has used no kernel yet; run the program on its inputs, and then save");
  }
  KCD_ASSIGN_OR_RETURN(const std::string bytes, writer.Encode());
  const absl::Status written = WriteFileAtomically(path, bytes);
  // To callers NOT_FOUND means a missing kernel, so a missing folder gets another code.
  if (absl::IsNotFound(written)) return absl::InvalidArgumentError(written.message());
  KCD_RETURN_IF_ERROR(written);
  return writer.artifacts();
}

}  // namespace kcd::client
