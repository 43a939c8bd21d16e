// A cache entry as bytes, for any store that can be damaged:
//
//   offset  bytes  content
//        0      8  89 'K' 'C' 'E' 0d 0a 1a 0a
//        8      4  the format's version, little-endian: 1
//       12     32  SHA-256 of all that follows
//       44     32  the key, so that an entry under the wrong name is caught
//       76      8  the value's length, little-endian
//       84         the value, as one zstd frame

#pragma once

#include <string>
#include <string_view>

#include "base/sha256.h"
#include "base/status.h"

namespace kcd {

inline constexpr size_t kMaxEntryBytes = size_t{1} << 30;

absl::StatusOr<std::string> EncodeEntry(const Digest& key, std::string_view value);

// The value, or DATA_LOSS unless `entry` is whole, of this format and made for `key`.
absl::StatusOr<std::string> DecodeEntry(const Digest& key, std::string_view entry,
                                        size_t max_value_bytes = kMaxEntryBytes);

}  // namespace kcd
