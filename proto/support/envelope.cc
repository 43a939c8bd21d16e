#include "proto/support/envelope.h"

#include <cstring>
#include <utility>

#include "base/sha256.h"

namespace kcd {
namespace {

struct [[gnu::packed]] Header {
  char magic[8];
  uint32_t version;
  uint64_t length;
  Digest checksum;
};
static_assert(sizeof(Header) == Envelope::kHeaderBytes);

}  // namespace

std::string Envelope::Seal(std::string_view message) const {
  Header header{.version = version, .length = message.size(), .checksum = Sha256Of(message)};
  magic.copy(header.magic, sizeof header.magic);
  return std::string(reinterpret_cast<const char*>(&header), sizeof header).append(message);
}

absl::Status Envelope::Open(std::string_view bytes, google::protobuf::MessageLite& message) const {
  if (!bytes.starts_with(magic)) {
    return InvalidArgument("this is not a kcd {}; make one with `{}`", noun, command);
  }
  const auto cut = [&] { return DataLoss("the {} is cut short; {}", noun, cure); };
  Header header{};
  if (bytes.size() < sizeof header) return cut();
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.version > version) {
    return FailedPrecondition(
        "the {} has format version {} but this kcd reads up to {}; upgrade kcd", noun,
        uint32_t{header.version}, version);
  }
  const std::string_view body = bytes.substr(sizeof header);
  if (body.size() < header.length) return cut();
  if (header.version == 0 || body.size() != header.length || !std::in_range<int>(body.size()) ||
      Sha256Of(body) != header.checksum ||
      !message.ParseFromArray(body.data(), static_cast<int>(body.size()))) {
    return Damaged();
  }
  return absl::OkStatus();
}

}  // namespace kcd
