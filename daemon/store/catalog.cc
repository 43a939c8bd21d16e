#include "daemon/store/catalog.h"

#include <algorithm>
#include <map>
#include <set>

#include "daemon/toolchain/toolchain.h"
#include "kernels/plan/assembly.h"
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

Digest ImportedKey(const v1::CompileKernelRequest& request, const std::string& target) {
  return ImportedKey(RequestDigest(request), target);
}

// Without what follows from a request's example values, or from the compiler's naming.
std::string BarePlan(const v1::Artifact& artifact) {
  v1::LaunchPlan plan = artifact.plan();
  for (v1::ScalarOperand& scalar : *plan.mutable_scalars()) scalar.clear_default_value();
  for (v1::Step& step : *plan.mutable_steps()) {
    if (step.has_launch()) step.mutable_launch()->clear_symbol();
  }
  return plan.SerializeAsString();
}

// Equal for requests that differ only in examples that lead to the same code and plan.
Digest VariantKey(const v1::Artifact& planned, std::span<const Digest> module_keys) {
  const v1::CompileKernelRequest& request = planned.provenance().request();
  Sha256 key;
  key.AddField(Bytes(RequestDigest(request))).AddField(request.configuration());
  for (const Digest& module : module_keys) key.AddField(Hex(module));
  return key.AddField(BarePlan(planned)).Finish();
}

// Equal for artifacts that differ only in the toolkit that compiles them.
Digest CodeKey(const v1::Artifact& artifact) {
  Sha256 key;
  key.AddField(artifact.provenance().kcd_version()).AddField(BarePlan(artifact));
  for (const v1::Module& module : artifact.modules()) {
    v1::ModuleInputs inputs = module.inputs();
    inputs.clear_toolkit_headers();
    if (inputs.has_assembly()) inputs.mutable_assembly()->clear_assembler();
    key.AddField(Bytes(ModuleKey(inputs, artifact.target(), {})));
  }
  return key.Finish();
}

std::string DescribeModule(const std::string& key, const v1::Module& module) {
  std::string text = key.substr(0, 12);
  for (const v1::KernelResources& kernel : module.kernels()) text += " " + kernel.symbol();
  return text;
}

std::string RequestOf(const v1::Artifact& artifact) {
  return artifact.provenance().request().SerializeAsString();
}

bool CallerCanRun(const v1::Artifact& artifact, const v1::CallOptions& call) {
  const auto within = [](uint32_t needed, uint32_t limit) { return limit == 0 || needed <= limit; };
  return within(artifact.plan_version(), call.plan_version()) &&
         within(artifact.provenance().compiler().min_driver_version(), call.driver_version());
}

}  // namespace

void Catalog::Note(const v1::Artifact& planned, std::span<const Digest> module_keys) {
  const Digest key = VariantKey(planned, module_keys);
  if (disk_.notes.Get(key)) return;
  v1::Artifact note;
  *note.mutable_provenance()->mutable_request() = planned.provenance().request();
  for (const Digest& module : module_keys) note.add_modules()->set_key(Hex(module));
  disk_.notes.Put(key, MakeBlob(note.SerializeAsString()));
}

absl::StatusOr<v1::ListCachedRequestsResponse> Catalog::List(
    const std::function<bool()>& abandoned) {
  // What is about to be evicted is not listed.
  disk_.quota.Sweep();
  // The modules first: each is written after a note that names it.
  std::map<std::string, Digest> cached;
  for (const DiskStore::Entry& entry : disk_.modules.List()) cached[Hex(entry.key)] = entry.key;
  const auto is_cached = [&](const v1::Module& module) { return cached.contains(module.key()); };

  v1::ListCachedRequestsResponse response;
  size_t bytes = 0;
  std::set<std::string> explained;
  const auto add = [&](const v1::Artifact& artifact, bool whole) -> absl::Status {
    for (const v1::Module& module : artifact.modules()) explained.insert(module.key());
    if (!whole) return absl::OkStatus();
    bytes += (*response.add_requests() = artifact.provenance().request()).ByteSizeLong();
    if (bytes <= kMaxListBytes) return absl::OkStatus();
    return FailedPrecondition(
        "the cache's requests pass the limit of 1 GiB; prune it, or export request files");
  };

  for (const DiskStore::Entry& entry : disk_.notes.List()) {
    if (abandoned()) return absl::CancelledError();
    v1::Artifact note;
    if (!note.ParseFromString(disk_.notes.Peek(entry.key).value_or("")) || note.modules().empty()) {
      continue;
    }
    // An imported entry says for itself what it answers, and with which modules.
    const v1::CompileKernelRequest& request = note.provenance().request();
    if (note.modules(0).key() == Hex(ImportedKey(request, request.target()))) continue;
    KCD_RETURN_IF_ERROR(add(note, std::ranges::all_of(note.modules(), is_cached)));
  }

  std::map<std::string, std::string> unnoted;
  for (const auto& [name, key] : cached) {
    if (abandoned()) return absl::CancelledError();
    if (explained.contains(name)) continue;
    const absl::StatusOr<std::string> entry = disk_.modules.Peek(key);
    if (!entry.ok()) continue;
    const absl::StatusOr<v1::Bundle> imported = DecodeBundle(*entry);
    if (!imported.ok()) {
      v1::Module module;
      if (!module.ParseFromString(*entry)) module.Clear();
      if (!IsPart(module)) unnoted[name] = DescribeModule(name, module);
      continue;
    }
    for (const v1::BundleEntry& each : imported->entries()) {
      KCD_ASSIGN_OR_RETURN(const v1::Artifact artifact, Unpack(*imported, each));
      KCD_RETURN_IF_ERROR(add(artifact, /*whole=*/true));
    }
  }
  for (const auto& [name, description] : unnoted) {
    if (!explained.contains(name)) response.add_modules_without_request(description);
  }
  return response;
}

absl::Status Catalog::Import(const v1::ImportArtifactsRequest& request) {
  std::map<Digest, std::vector<v1::Artifact>> groups;
  for (const std::string& bytes : request.artifacts()) {
    KCD_ASSIGN_OR_RETURN(v1::Artifact artifact, DecodeArtifact(bytes));
    const Digest key = ImportedKey(artifact.provenance().request(), artifact.target());
    groups[key].push_back(std::move(artifact));
  }
  const std::scoped_lock lock(import_mutex_);
  for (const auto& [key, artifacts] : groups) KCD_RETURN_IF_ERROR(Store(key, artifacts));
  return absl::OkStatus();
}

absl::Status Catalog::Store(const Digest& key, const std::vector<v1::Artifact>& artifacts) {
  DiskStore& cache = disk_.modules;
  BundleWriter writer;
  if (const auto earlier = DecodeBundle(cache.Peek(key).value_or("")); earlier.ok()) {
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
  cache.Put(key, bundle);
  if (cache.Peek(key).value_or("") != *bundle) {
    const std::string problem = cache.Stats().problem;
    return FailedPrecondition(
        "the daemon's cache cannot store it ({}); see --cache-dir and --cache-size",
        problem.empty() ? "it is too small" : problem);
  }

  for (const v1::Artifact& artifact : artifacts) {
    // With the same compiler, these also answer other requests that share them.
    for (v1::Module module : artifact.modules()) {
      const Digest module_key =
          ModuleKey(module.inputs(), artifact.target(), artifact.provenance().compiler());
      if (Hex(module_key) != module.key() || cache.Peek(module_key).ok()) continue;
      module.clear_name();
      module.clear_key();
      module.clear_inputs();
      cache.Put(module_key, MakeBlob(module.SerializeAsString()));
    }
  }
  // Like a note, the entry must outlast the modules that it explains.
  cache.NoteUse(key);
  return absl::OkStatus();
}

std::optional<v1::Artifact> Catalog::FindImported(const v1::Artifact& planned,
                                                  const v1::CallOptions& call, Wanted wanted) {
  const v1::CompileKernelRequest& request = planned.provenance().request();
  for (const Digest& digest : DigestsToSearch(request)) {
    const Digest key = ImportedKey(digest, planned.target());
    const absl::StatusOr<std::string> stored = disk_.modules.Peek(key);
    const absl::StatusOr<v1::Bundle> bundle = stored.ok() ? DecodeBundle(*stored) : stored.status();
    if (!bundle.ok()) continue;

    std::multimap<Likeness, const v1::BundleEntry*, std::greater<>> fits;
    for (const v1::BundleEntry& entry : bundle->entries()) {
      const v1::Artifact& artifact = entry.artifact();
      if (CallerCanRun(artifact, call) && CheckServes(artifact, request).ok()) {
        fits.emplace(LikenessOf(artifact, request), &entry);
      }
    }
    for (const auto& [likeness, entry] : fits) {
      absl::StatusOr<v1::Artifact> artifact = Unpack(*bundle, *entry);
      if (!artifact.ok()) continue;
      if (wanted == Wanted::kSameCode && CodeKey(*artifact) != CodeKey(planned)) continue;
      disk_.modules.NoteUse(key);
      Readdress(request, *artifact);
      return *std::move(artifact);
    }
  }
  return std::nullopt;
}

}  // namespace kcd
