#include "client/cpp/bundle/bundle_set.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "client/cpp/runtime/launcher.h"
#include "client/cpp/runtime/plan_check.h"
#include "proto/support/artifact_file.h"
#include "proto/support/bundle_file.h"
#include "proto/support/bundle_match.h"
#include "proto/support/kind.h"
#include "proto/support/request_digest.h"
#include "proto/support/target.h"

namespace kcd::client {
namespace {

using Request = v1::CompileKernelRequest;

constexpr int kMostShown = 4;

// How well an artifact serves a request. The greatest rank is the best.
struct Rank {
  // Later targets rank higher, so of those that run here the one that was asked for is highest.
  int target = 0;
  Likeness likeness;

  auto operator<=>(const Rank&) const = default;
};

absl::StatusOr<int> RankTarget(const v1::Artifact& artifact, const Target& asked) {
  const absl::StatusOr<Target> own = ParseTarget(artifact.target());
  if (own.ok() && own->IsHost() && own->RunsOn(asked.cpu)) return static_cast<int>(own->cpu);
  if (own.ok() && !own->IsHost() && (*own == asked || own->RunsOn(asked.sm))) {
    return 2 * own->sm + (own->exact == asked.exact);
  }
  return FailedPrecondition("it is for {}", Printable(artifact.target()));
}

absl::StatusOr<Rank> RankOf(const v1::BundleEntry& entry, const Request& request,
                            const Target& asked) {
  const v1::Artifact& artifact = entry.artifact();
  Rank rank;
  KCD_ASSIGN_OR_RETURN(rank.target, RankTarget(artifact, asked));
  // A wrong index must cost a miss, and never give another kernel's numbers.
  if (Bytes(RequestDigest(artifact.provenance().request())) != entry.request_digest()) {
    return DataLoss("it is not the kernel that the bundle's index says");
  }
  KCD_RETURN_IF_ERROR(CheckServes(artifact, request));
  rank.likeness = LikenessOf(artifact, request);
  return rank;
}

// An earlier GPU's code may want more shared memory than this one has, and a later compiler's a
// newer driver. A request for some other machine's GPU takes only code for that very target.
absl::Status CheckRunsOn(const v1::Artifact& artifact, const Target& asked,
                         const Request& request) {
  if (asked.IsHost()) return absl::OkStatus();
  const bool same_target = artifact.target() == asked.Name();
  if (same_target && request.call().driver_version() == 0) return absl::OkStatus();
  const absl::StatusOr<const Device*> device = FindDevice(kCurrentDevice);
  if (device.ok() && TargetForDevice((*device)->sm) == asked) {
    return Launcher(artifact).CheckDevice(**device);
  }
  if (!same_target) return FailedPrecondition("it is for {}", artifact.target());
  if (artifact.provenance().compiler().min_driver_version() > request.call().driver_version()) {
    return FailedPrecondition("it needs a newer driver");
  }
  return absl::OkStatus();
}

}  // namespace

std::string DescribeKernel(const Request& request) {
  std::string text = DescribeKind(request);
  for (int i = 0; i < std::min(request.tensors_size(), kMostShown); ++i) {
    const v1::Tensor& tensor = request.tensors(i);
    const std::vector<int64_t> shape(tensor.shape().begin(), tensor.shape().end());
    text += Printable(fmt::format("{} {} {} {}", i == 0 ? " on" : ",", tensor.name(),
                                  tensor.dtype(), FormatSizes(shape)));
  }
  return text + (request.tensors_size() > kMostShown ? ", ..." : "");
}

absl::Status CheckTrusted(const v1::Bundle& bundle, bool trusted, std::string_view how) {
  if (trusted) return absl::OkStatus();
  for (const v1::BundleEntry& entry : bundle.entries()) {
    // A target that this version does not know may be a later one's CPU.
    if (entry.artifact().target().starts_with("sm_")) continue;
    return FailedPrecondition(
        "the bundle holds native code for {}, which can do all that a library can; if you trust "
        "its maker, {}set KCD_TRUST_HOST_CODE=1",
        Quoted(entry.artifact().target()), how.empty() ? "" : fmt::format("{} or ", how));
  }
  return absl::OkStatus();
}

void BundleSet::Add(std::string name, v1::Bundle bundle) {
  std::erase_if(bundles_, [&](const auto& loaded) { return loaded->name == name; });
  auto loaded = std::make_shared<Loaded>(Loaded{std::move(name), std::move(bundle)});
  for (const v1::BundleEntry& entry : loaded->bundle.entries()) {
    loaded->by_digest.emplace(entry.request_digest(), &entry);
  }
  bundles_.insert(bundles_.begin(), std::move(loaded));
}

absl::StatusOr<std::string> BundleSet::Find(const Request& request) const {
  const absl::StatusOr<Target> asked = ParseTarget(request.target());
  if (!asked.ok()) return Missing(request, {std::string(Message(asked.status()))});

  // Equals stay in the order in which they were added.
  std::multimap<Rank, std::pair<const Loaded*, const v1::BundleEntry*>, std::greater<>> fits;
  std::vector<std::string> reasons;
  for (const Digest& digest : DigestsToSearch(request)) {
    for (const auto& loaded : bundles_) {
      for (auto [at, end] = loaded->by_digest.equal_range(Bytes(digest)); at != end; ++at) {
        const absl::StatusOr<Rank> rank = RankOf(*at->second, request, *asked);
        if (rank.ok()) fits.emplace(*rank, std::pair(loaded.get(), at->second));
        if (!rank.ok()) reasons.emplace_back(Message(rank.status()));
      }
    }
  }
  for (const auto& [rank, fit] : fits) {
    absl::StatusOr<v1::Artifact> artifact = Unpack(fit.first->bundle, *fit.second);
    KCD_RETURN_IF_ERROR(At(Printable(fit.first->name), artifact.status()));
    Readdress(request, *artifact);
    absl::Status usable = CheckArtifact(*artifact);
    if (usable.ok()) usable = CheckRunsOn(*artifact, *asked, request);
    if (usable.ok()) return EncodeArtifact(*artifact);
    reasons.emplace_back(Message(usable));
  }
  return Missing(request, reasons);
}

absl::Status BundleSet::Missing(const Request& request,
                                const std::vector<std::string>& reasons) const {
  std::vector<std::string> names;
  names.reserve(bundles_.size());
  for (const auto& loaded : bundles_) names.push_back(Printable(loaded->name));
  std::string message = fmt::format("{}, for {}, is not in the bundle {}", DescribeKernel(request),
                                    Printable(request.target()), absl::StrJoin(names, " or "));
  if (reasons.empty()) message += "\n  no kernel there has this code, options, dtypes and ranks";
  std::set<std::string_view> shown;
  for (const std::string& reason : reasons) {
    if (shown.size() < kMostShown && shown.insert(reason).second) {
      message += "\n  a variant there does not serve: " + reason;
    }
  }
  return absl::NotFoundError(message);
}

}  // namespace kcd::client
