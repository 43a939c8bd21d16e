#include "proto/support/bundle_file.h"

#include <zstd.h>

#include "base/file.h"
#include "base/text.h"
#include "proto/support/artifact_file.h"
#include "proto/support/envelope.h"
#include "proto/support/request_digest.h"

namespace kcd {
namespace {

constexpr Envelope kEnvelope = {.magic = "\x89KCB\r\n\x1a\n",
                                .version = 1,
                                .noun = "bundle",
                                .command = "kcdctl bundle export",
                                .cure = "copy or export it again"};

constexpr uint64_t kMaxModuleBytes = uint64_t{256} << 20;
constexpr uint64_t kMaxArtifactModuleBytes = uint64_t{1} << 30;

// Past any limit if the frame does not say.
uint64_t ContentBytes(std::string_view frame) {
  return ZSTD_getFrameContentSize(frame.data(), frame.size());
}

bool IsWellFormed(const v1::Bundle& bundle, const v1::BundleEntry& entry) {
  uint64_t total = 0;
  for (const uint32_t index : entry.modules()) {
    if (std::cmp_greater_equal(index, bundle.modules_size())) return false;
    const uint64_t bytes = ContentBytes(bundle.modules(static_cast<int>(index)));
    if (bytes > kMaxModuleBytes) return false;
    total += bytes;
  }
  return total <= kMaxArtifactModuleBytes && entry.request_digest().size() == sizeof(Digest) &&
         entry.artifact().modules().empty();
}

absl::StatusOr<std::string> Compress(std::string_view bytes) {
  std::string frame(ZSTD_compressBound(bytes.size()), '\0');
  const size_t size =
      ZSTD_compress(frame.data(), frame.size(), bytes.data(), bytes.size(), ZSTD_CLEVEL_DEFAULT);
  if (ZSTD_isError(size)) return absl::InternalError(ZSTD_getErrorName(size));
  return frame.substr(0, size);
}

}  // namespace

bool LooksLikeBundle(std::string_view bytes) { return bytes.starts_with(kEnvelope.magic); }

absl::StatusOr<v1::Bundle> DecodeBundle(std::string_view bytes) {
  if (LooksLikeArtifact(bytes)) {
    return InvalidArgument(
        "this is one artifact, and not a bundle; `kcdctl bundle export BUNDLE ARTIFACT` makes one");
  }
  if (bytes.size() < kEnvelope.magic.size() && kEnvelope.magic.starts_with(bytes)) {
    bytes = kEnvelope.magic;  // It is cut short, and is told so.
  }
  v1::Bundle bundle;
  KCD_RETURN_IF_ERROR(kEnvelope.Open(bytes, bundle));
  if (bundle.digest_version() > kRequestDigestVersion) {
    return FailedPrecondition(
        "the bundle's index has version {} but this kcd reads up to {}; upgrade kcd",
        bundle.digest_version(), kRequestDigestVersion);
  }
  if (bundle.digest_version() == 0) return kEnvelope.Damaged();
  for (const v1::BundleEntry& entry : bundle.entries()) {
    if (!IsWellFormed(bundle, entry)) return kEnvelope.Damaged();
  }
  return bundle;
}

absl::StatusOr<v1::Bundle> ReadBundleFile(const std::filesystem::path& path) {
  const absl::StatusOr<std::string> bytes = ReadFile(path, kMaxBundleBytes);
  // To the C API, the codes of a missing and of a long file mean other things.
  if (!bytes.ok()) return absl::InvalidArgumentError(Printable(Message(bytes.status())));
  absl::StatusOr<v1::Bundle> bundle = DecodeBundle(*bytes);
  KCD_RETURN_IF_ERROR(At(Printable(path.native()), bundle.status()));
  return bundle;
}

absl::StatusOr<v1::Artifact> Unpack(const v1::Bundle& bundle, const v1::BundleEntry& entry) {
  v1::Artifact artifact = entry.artifact();
  for (const uint32_t index : entry.modules()) {
    const std::string& frame = bundle.modules(static_cast<int>(index));
    std::string bytes(ContentBytes(frame), '\0');
    if (ZSTD_decompress(bytes.data(), bytes.size(), frame.data(), frame.size()) != bytes.size() ||
        !artifact.add_modules()->ParseFromString(bytes)) {
      return kEnvelope.Damaged();
    }
  }
  return artifact;
}

absl::Status BundleWriter::Add(v1::Artifact artifact) {
  Entry entry;
  Sha256 whole;
  uint64_t total = 0;
  for (const v1::Module& module : artifact.modules()) {
    const std::string bytes = module.SerializeAsString();
    total += bytes.size();
    if (bytes.size() > kMaxModuleBytes || total > kMaxArtifactModuleBytes) {
      return InvalidArgument(
          "module {} passes a bundle's limit of 256 MiB, or 1 GiB for an artifact; keep that "
          "artifact in a file of its own",
          Quoted(module.name()));
    }
    const Digest digest = entry.modules.emplace_back(Sha256Of(bytes));
    whole.AddField(Bytes(digest));
    if (modules_.contains(digest)) continue;
    KCD_ASSIGN_OR_RETURN(modules_[digest], Compress(bytes));
  }
  artifact.clear_modules();
  const Digest request = RequestDigest(artifact.provenance().request());
  const std::pair key(request, whole.AddField(artifact.SerializeAsString()).Finish());
  entry.artifact = std::move(artifact);
  entries_.try_emplace(key, std::move(entry));
  return absl::OkStatus();
}

absl::Status BundleWriter::Add(const v1::Bundle& bundle, const v1::BundleEntry& entry) {
  KCD_ASSIGN_OR_RETURN(v1::Artifact artifact, Unpack(bundle, entry));
  return Add(std::move(artifact));
}

void BundleWriter::Add(v1::TuningRecord record) {
  // These belong to the daemon that held it.
  record.clear_stored_micros();
  record.clear_published();
  v1::TuningRecord& kept = records_[{record.key(), record.device()}];
  kept = std::move(record);
}

absl::StatusOr<std::string> BundleWriter::Encode() const {
  v1::Bundle bundle;
  bundle.set_digest_version(kRequestDigestVersion);
  std::map<Digest, uint32_t> indices;
  for (const auto& [key, entry] : entries_) {
    v1::BundleEntry& added = *bundle.add_entries();
    added.set_request_digest(std::string(Bytes(key.first)));
    *added.mutable_artifact() = entry.artifact;
    for (const Digest& module : entry.modules) {
      const auto [index, is_new] = indices.try_emplace(module, bundle.modules_size());
      if (is_new) bundle.add_modules(modules_.at(module));
      added.add_modules(index->second);
    }
  }
  for (const auto& [key, record] : records_) *bundle.add_tuning_records() = record;
  if (bundle.ByteSizeLong() > kMaxBundleBytes - Envelope::kHeaderBytes) {
    return InvalidArgument("the bundle would pass the limit of 2 GiB; make several smaller ones");
  }
  return kEnvelope.Seal(bundle.SerializeAsString());
}

}  // namespace kcd
