// A bundle as bytes, and the artifacts in it. kcd/v1/bundle.proto gives the format.

#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/sha256.h"
#include "base/status.h"
#include "kcd/v1/bundle.pb.h"

namespace kcd {

// What protobuf can parse.
inline constexpr size_t kMaxBundleBytes = (size_t{1} << 31) - 1;

bool LooksLikeBundle(std::string_view bytes);

// Fails as DecodeArtifact does. It unpacks no module, and checks no plan.
absl::StatusOr<v1::Bundle> DecodeBundle(std::string_view bytes);

// Errors start with the path.
absl::StatusOr<v1::Bundle> ReadBundleFile(const std::filesystem::path& path);

// The entry's artifact, whole. `bundle` is from DecodeBundle.
absl::StatusOr<v1::Artifact> Unpack(const v1::Bundle& bundle, const v1::BundleEntry& entry);

// Gathers a bundle. Its bytes depend on what was added, and not on the order or on repeats.
class BundleWriter {
 public:
  absl::Status Add(v1::Artifact artifact);
  // Copies an entry of another bundle.
  absl::Status Add(const v1::Bundle& bundle, const v1::BundleEntry& entry);
  // The exception: it replaces an earlier record with its key and device.
  void Add(v1::TuningRecord record);

  size_t artifacts() const { return entries_.size(); }
  size_t tuning_records() const { return records_.size(); }

  absl::StatusOr<std::string> Encode() const;

 private:
  struct Entry {
    // Without its modules.
    v1::Artifact artifact;
    std::vector<Digest> modules;
  };

  // By the request's digest, and then by that of the whole artifact.
  std::map<std::pair<Digest, Digest>, Entry> entries_;
  // Compressed, by the digest of what they hold.
  std::map<Digest, std::string> modules_;
  std::map<std::pair<std::string, std::string>, v1::TuningRecord> records_;
};

}  // namespace kcd
