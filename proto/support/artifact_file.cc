#include "proto/support/artifact_file.h"

#include "proto/support/envelope.h"

namespace kcd {
namespace {

constexpr Envelope kEnvelope = {.magic = "\x89KCD\r\n\x1a\n",
                                .version = 1,
                                .noun = "artifact",
                                .command = "kcdctl compile",
                                .cure = "compile it again"};

}  // namespace

std::string EncodeArtifact(const v1::Artifact& artifact) {
  return kEnvelope.Seal(artifact.SerializeAsString());
}

bool LooksLikeArtifact(std::string_view bytes) { return bytes.starts_with(kEnvelope.magic); }

absl::StatusOr<v1::Artifact> DecodeArtifact(std::string_view bytes) {
  v1::Artifact artifact;
  KCD_RETURN_IF_ERROR(kEnvelope.Open(bytes, artifact));
  return artifact;
}

}  // namespace kcd
