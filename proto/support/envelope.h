// The header that artifacts and bundles share: a magic number, a version, a length and a checksum.
// kcd/v1/artifact.proto gives its layout.

#pragma once

#include <google/protobuf/message_lite.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"

namespace kcd {

struct Envelope {
  static constexpr size_t kHeaderBytes = 52;

  // 8 bytes.
  std::string_view magic;
  // The one that is written, and the newest that is read.
  uint32_t version;
  // For messages: "artifact", the command that makes one, and the cure for a damaged one.
  std::string_view noun;
  std::string_view command;
  std::string_view cure;

  std::string Seal(std::string_view message) const;

  // DATA_LOSS for a cut or damaged file, FAILED_PRECONDITION for a newer format, and
  // INVALID_ARGUMENT for something else altogether.
  absl::Status Open(std::string_view bytes, google::protobuf::MessageLite& message) const;

  absl::Status Damaged() const { return DataLoss("the {} is damaged; {}", noun, cure); }
};

}  // namespace kcd
