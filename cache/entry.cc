#include "cache/entry.h"

#include <zstd.h>

#include <array>
#include <cstddef>
#include <cstring>

namespace kcd {
namespace {

constexpr std::array<char, 8> kMagic = {'\x89', 'K', 'C', 'E', '\r', '\n', '\x1a', '\n'};
constexpr uint32_t kFormatVersion = 1;
// A caller waits while an entry is written.
constexpr int kCompressionLevel = 1;

struct [[gnu::packed]] Header {
  std::array<char, 8> magic;
  uint32_t version;
  Digest checksum;
  Digest key;
  uint64_t length;
};
static_assert(sizeof(Header) == 84);

Digest Checksum(std::string_view entry) { return Sha256Of(entry.substr(offsetof(Header, key))); }

}  // namespace

absl::StatusOr<std::string> EncodeEntry(const Digest& key, std::string_view value) {
  if (value.size() > kMaxEntryBytes) {
    return InvalidArgument("a cache entry holds at most {} bytes", kMaxEntryBytes);
  }
  std::string entry(sizeof(Header) + ZSTD_compressBound(value.size()), '\0');
  const size_t size = ZSTD_compress(entry.data() + sizeof(Header), entry.size() - sizeof(Header),
                                    value.data(), value.size(), kCompressionLevel);
  if (ZSTD_isError(size)) return absl::InternalError(ZSTD_getErrorName(size));
  entry.resize(sizeof(Header) + size);

  const Header header{
      .magic = kMagic, .version = kFormatVersion, .key = key, .length = value.size()};
  std::memcpy(entry.data(), &header, sizeof header);
  const Digest checksum = Checksum(entry);
  std::memcpy(entry.data() + offsetof(Header, checksum), checksum.data(), checksum.size());
  return entry;
}

absl::StatusOr<std::string> DecodeEntry(const Digest& key, std::string_view entry,
                                        size_t max_value_bytes) {
  Header header{};
  if (entry.size() < sizeof header) return DataLoss("the entry is cut short");
  std::memcpy(&header, entry.data(), sizeof header);
  if (header.magic != kMagic || header.version != kFormatVersion) {
    return DataLoss("this is not a cache entry of format {}", kFormatVersion);
  }
  if (header.checksum != Checksum(entry) || header.length > max_value_bytes) {
    return DataLoss("the entry is damaged");
  }
  if (header.key != key) return DataLoss("the entry belongs to another key");

  const std::string_view frame = entry.substr(sizeof header);
  if (ZSTD_getFrameContentSize(frame.data(), frame.size()) != header.length) {
    return DataLoss("the entry's two lengths differ");
  }
  std::string value(header.length, '\0');
  if (ZSTD_decompress(value.data(), value.size(), frame.data(), frame.size()) != value.size()) {
    return DataLoss("the entry does not decompress");
  }
  return value;
}

}  // namespace kcd
