#include "client/cpp/bundle/layer.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>

#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/text.h"
#include "client/cpp/bundle/shelf.h"
#include "client/cpp/bundle/used_artifacts.h"
#include "client/cpp/tuning/records.h"
#include "proto/support/bundle_file.h"

namespace kcd::client {
namespace {

namespace fs = std::filesystem;
using Request = v1::CompileKernelRequest;

// Where the process's kernels come from.
struct Sources {
  Shelf shelf;
  bool only = false;
};

struct Process {
  // Held only to copy or change the rest, since a fork waits for it.
  std::mutex mutex;
  bool environment_read = false;
  Sources sources;
  UsedArtifacts used;
};

Process& ThisProcess() {
  static Process* const process = [] {
    static auto* const made = new Process;
    const auto unlock = [] { made->mutex.unlock(); };
    pthread_atfork([] { made->mutex.lock(); }, unlock, unlock);
    return made;
  }();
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

void Shelve(std::vector<NamedBundle> bundles, bool only) {
  for (const NamedBundle& each : bundles) {
    const auto& records = each.bundle.tuning_records();
    AddTuningRecords({records.begin(), records.end()}, Origin::kBundle);
  }
  Process& process = ThisProcess();
  const std::scoped_lock lock(process.mutex);
  for (NamedBundle& each : bundles) {
    process.sources.shelf.Add(std::move(each.name), std::move(each.bundle));
  }
  process.sources.only |= only;
}

// Until it succeeds, each call tries again. Threads that race load the same bundles, harmlessly.
absl::Status ReadEnvironment() {
  Process& process = ThisProcess();
  if (const std::scoped_lock lock(process.mutex); process.environment_read) return absl::OkStatus();
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string(value ? value : "");
  };
  const std::string only = variable("KCD_BUNDLE_ONLY");
  if (!only.empty() && only != "0" && only != "1") {
    return InvalidArgument("KCD_BUNDLE_ONLY is {}; set it to 1 or 0", Quoted(only));
  }
  const std::vector<std::string> paths =
      absl::StrSplit(variable("KCD_BUNDLE"), ':', absl::SkipEmpty());
  std::vector<NamedBundle> bundles;
  for (const std::string& path : paths) {
    absl::StatusOr<NamedBundle> bundle = Read(path, /*trusted=*/false, "");
    KCD_RETURN_IF_ERROR(At("KCD_BUNDLE", bundle.status()));
    bundles.push_back(*std::move(bundle));
  }
  Shelve(std::move(bundles), only == "1");
  const std::scoped_lock lock(process.mutex);
  process.environment_read = true;
  return absl::OkStatus();
}

absl::StatusOr<std::string> Fetch(const Compiler& daemon, const Request& request,
                                  const Hooks& hooks) {
  KCD_RETURN_IF_ERROR(ReadEnvironment());
  std::unique_lock lock(ThisProcess().mutex);
  const auto [shelf, only] = ThisProcess().sources;
  lock.unlock();
  if (shelf.empty() && only) {
    return absl::NotFoundError(
        "KCD_BUNDLE_ONLY is 1, but no bundle is loaded; name one in KCD_BUNDLE");
  }
  // With no daemon to turn to, a bundle is no cache.
  if (shelf.empty() || (request.call().no_cache() && !only)) return daemon(request, hooks);

  absl::StatusOr<std::string> found = shelf.Find(request);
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

absl::StatusOr<Compiler> WithBundles(Compiler inner, const std::shared_ptr<Connection>&) {
  auto fetch = std::make_shared<const Compiler>(std::bind_front(Fetch, std::move(inner)));
  return [fetch](const Request& request, const Hooks& hooks) -> absl::StatusOr<std::string> {
    KCD_ASSIGN_OR_RETURN(std::string artifact, (*fetch)(request, hooks));
    const std::scoped_lock lock(ThisProcess().mutex);
    ThisProcess().used.Note(request, artifact, fetch);
    return artifact;
  };
}

absl::StatusOr<bool> RunsFromBundlesAlone() {
  KCD_RETURN_IF_ERROR(ReadEnvironment());
  const std::scoped_lock lock(ThisProcess().mutex);
  return ThisProcess().sources.only;
}

absl::StatusOr<size_t> LoadArtifacts(const fs::path& path, const LoadOptions& options) {
  std::vector<NamedBundle> bundles;
  KCD_ASSIGN_OR_RETURN(bundles.emplace_back(),
                       Read(path, options.trust_host_code, "load it with `trust_host_code`"));
  const size_t artifacts = bundles[0].bundle.entries_size();
  Shelve(std::move(bundles), options.only);
  return artifacts;
}

absl::StatusOr<size_t> SaveArtifacts(const fs::path& path, const Hooks& hooks) {
  std::unique_lock lock(ThisProcess().mutex);
  const UsedArtifacts used = ThisProcess().used;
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
  // NOT_FOUND is for a kernel.
  if (absl::IsNotFound(written)) return absl::InvalidArgumentError(written.message());
  KCD_RETURN_IF_ERROR(written);
  return writer.artifacts();
}

}  // namespace kcd::client
