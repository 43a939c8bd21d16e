// A cache entry as bytes, for a store that other hosts write to:
//
//   offset  bytes  content
//        0      8  89 'K' 'C' 'R' 0d 0a 1a 0a
//        8      4  the format's version, little-endian: 1
//       12     32  HMAC-SHA-256 of all the other bytes, or zeros if it is not signed
//       44         an entry as cache/entry.h has it
//
// The inner entry holds its key, so a signed entry is of no use under another name.

#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/sha256.h"
#include "base/status.h"

namespace kcd {

// Of an entry, and of the value in it.
inline constexpr size_t kMaxRemoteEntryBytes = size_t{16} << 20;
inline constexpr size_t kMaxRemoteValueBytes = size_t{128} << 20;

// Signed with the first of `secrets`, if there is any.
absl::StatusOr<std::string> EncodeRemoteEntry(const Digest& key, std::string_view value,
                                              std::span<const std::string> secrets);

// The value, or DATA_LOSS. Unless `secrets` is empty the entry must be signed with one of them,
// which is checked before anything is decompressed.
absl::StatusOr<std::string> DecodeRemoteEntry(const Digest& key, std::string_view entry,
                                              std::span<const std::string> secrets);

}  // namespace kcd
