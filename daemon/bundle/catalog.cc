#include "daemon/bundle/catalog.h"

#include <algorithm>
#include <map>
#include <set>

#include "daemon/toolchain.h"
#include "proto/support/artifact_file.h"
#include "proto/support/bundle_file.h"
#include "proto/support/bundle_match.h"
#include "proto/support/request_digest.h"

namespace kcd {
namespace {

constexpr size_t kMaxListBytes = size_t{1} << 30;

Digest ImportedKey(const Digest& request, const std::string& target) {
  return Sha256().AddField("imported").AddField(Bytes(request)).AddField(target).Finish();
}

// Equal for requests that differ only in examples that lead to the same code and plan.
Digest VariantKey(const v1::Artifact& artifact) {
  v1::LaunchPlan plan = artifact.plan();
  for (v1::ScalarOperand& scalar : *plan.mutable_scalars()) scalar.clear_default_value();
  const v1::CompileKernelRequest& request = artifact.provenance().request();
  Sha256 key;
  key.AddField(Bytes(RequestDigest(request))).AddField(request.configuration());
  for (const v1::Module& module : artifact.modules()) key.AddField(module.key());
  return key.AddField(plan.SerializeAsString()).Finish();
}

Blob NoteOf(const v1::Artifact& artifact, const std::vector<std::string>& keys) {
  v1::Artifact note;
  *note.mutable_provenance()->mutable_request() = artifact.provenance().request();
  for (const std::string& key : keys) note.add_modules()->set_key(key);
  return MakeBlob(note.SerializeAsString());
}

std::string RequestOf(const v1::Artifact& artifact) {
  return artifact.provenance().request().SerializeAsString();
}

bool SameBuild(const v1::Provenance& a, const v1::Provenance& b) {
  return a.kcd_version() == b.kcd_version() &&
         a.compiler().fingerprint() == b.compiler().fingerprint();
}

bool CallerCanRun(const v1::Artifact& artifact, const v1::CallOptions& call) {
  const auto within = [](uint32_t needed, uint32_t limit) { return limit == 0 || needed <= limit; };
  return within(artifact.plan_version(), call.plan_version()) &&
         within(artifact.provenance().compiler().min_driver_version(), call.driver_version());
}

}  // namespace

Catalog::Catalog(std::filesystem::path folder, DiskStore& cache)
    : cache_(cache), notes_(std::move(folder), cache.Stats().capacity_bytes / 8) {}

void Catalog::Note(const v1::Artifact& artifact) {
  const Digest key = VariantKey(artifact);
  if (notes_.Get(key)) return;
  std::vector<std::string> modules;
  for (const v1::Module& module : artifact.modules()) modules.push_back(module.key());
  notes_.Put(key, NoteOf(artifact, modules));
}

absl::StatusOr<v1::ListCachedRequestsResponse> Catalog::List(
    const std::function<bool()>& abandoned) {
  // The notes first: each is written after the entries that it names.
  const std::vector<DiskStore::Entry> notes = notes_.List();
  std::set<std::string> cached;
  for (const DiskStore::Entry& entry : cache_.List()) cached.insert(Hex(entry.key));
  const auto is_cached = [&](const v1::Module& module) { return cached.contains(module.key()); };

  v1::ListCachedRequestsResponse response;
  size_t bytes = 0;
  for (const DiskStore::Entry& entry : notes) {
    if (abandoned()) return absl::CancelledError();
    const absl::StatusOr<std::string> stored = notes_.Peek(entry.key);
    v1::Artifact note;
    if (!stored.ok() || !note.ParseFromString(*stored) ||
        !std::ranges::all_of(note.modules(), is_cached)) {
      continue;
    }
    bytes += stored->size();
    if (bytes > kMaxListBytes) {
      return FailedPrecondition(
          "the cache's requests pass the limit of 1 GiB; prune it, or export request files");
    }
    *response.add_requests() = note.provenance().request();
  }
  return response;
}

absl::Status Catalog::Import(const v1::ImportArtifactsRequest& request) {
  std::map<Digest, std::vector<v1::Artifact>> groups;
  for (const std::string& bytes : request.artifacts()) {
    KCD_ASSIGN_OR_RETURN(v1::Artifact artifact, DecodeArtifact(bytes));
    const Digest key =
        ImportedKey(RequestDigest(artifact.provenance().request()), artifact.target());
    groups[key].push_back(std::move(artifact));
  }
  const std::scoped_lock lock(import_mutex_);
  for (const auto& [key, artifacts] : groups) KCD_RETURN_IF_ERROR(Store(key, artifacts));
  return absl::OkStatus();
}

absl::Status Catalog::Store(const Digest& key, const std::vector<v1::Artifact>& artifacts) {
  BundleWriter writer;
  if (const auto earlier = DecodeBundle(cache_.Peek(key).value_or("")); earlier.ok()) {
    std::set<std::string> replaced;
    for (const v1::Artifact& artifact : artifacts) replaced.insert(RequestOf(artifact));
    for (const v1::BundleEntry& entry : earlier->entries()) {
      if (replaced.contains(RequestOf(entry.artifact()))) continue;
      writer.Add(*earlier, entry).IgnoreError();
    }
  }
  for (const v1::Artifact& artifact : artifacts) KCD_RETURN_IF_ERROR(writer.Add(artifact));
  KCD_ASSIGN_OR_RETURN(std::string bytes, writer.Encode());
  const Blob bundle = MakeBlob(std::move(bytes));
  cache_.Put(key, bundle);
  if (cache_.Peek(key).value_or("") != *bundle) {
    const std::string problem = cache_.Stats().problem;
    return FailedPrecondition(
        "the daemon's cache cannot store it ({}); see --cache-dir and --cache-size",
        problem.empty() ? "it is too small" : problem);
  }

  for (const v1::Artifact& artifact : artifacts) {
    // With the same compiler, these also answer other requests that share them.
    for (v1::Module module : artifact.modules()) {
      const Digest module_key =
          ModuleKey(module.inputs(), artifact.target(), artifact.provenance().compiler());
      if (Hex(module_key) != module.key() || cache_.Peek(module_key).ok()) continue;
      module.clear_name();
      module.clear_key();
      module.clear_inputs();
      cache_.Put(module_key, MakeBlob(module.SerializeAsString()));
    }
    notes_.Put(Sha256Of(artifact.SerializeAsString()), NoteOf(artifact, {Hex(key)}));
  }
  return absl::OkStatus();
}

std::optional<v1::Artifact> Catalog::FindImported(const v1::Artifact& planned,
                                                  const v1::CallOptions& call) {
  const v1::CompileKernelRequest& request = planned.provenance().request();
  for (const Digest& digest : DigestsToSearch(request)) {
    const Blob stored = cache_.Get(ImportedKey(digest, planned.target()));
    if (!stored) continue;
    const absl::StatusOr<v1::Bundle> bundle = DecodeBundle(*stored);
    if (!bundle.ok()) continue;

    std::multimap<Likeness, const v1::BundleEntry*, std::greater<>> fits;
    for (const v1::BundleEntry& entry : bundle->entries()) {
      const v1::Artifact& artifact = entry.artifact();
      const Likeness likeness = LikenessOf(artifact, request);
      // This very build would have shared its modules, had it wanted that variant here.
      if ((likeness.IsExact() || !SameBuild(artifact.provenance(), planned.provenance())) &&
          CallerCanRun(artifact, call) && CheckServes(artifact, request).ok()) {
        fits.emplace(likeness, &entry);
      }
    }
    for (const auto& [likeness, entry] : fits) {
      absl::StatusOr<v1::Artifact> artifact = Unpack(*bundle, *entry);
      if (!artifact.ok()) continue;
      Readdress(request, *artifact);
      return *std::move(artifact);
    }
  }
  return std::nullopt;
}

}  // namespace kcd
