// PEM files for TLS. They are checked as they are read, since a handshake that fails says little.

#pragma once

#include <filesystem>
#include <string>

#include "base/status.h"

namespace kcd {

// Who one end of a connection is, in PEM.
struct TlsIdentity {
  // Its own certificate first.
  std::string chain;
  std::string key;
};

// The key must be the certificate's and need no passphrase, and the certificate must be valid now.
// With an empty `key`, it is in the certificate's file.
absl::StatusOr<TlsIdentity> ReadTlsIdentity(const std::filesystem::path& certificate,
                                            const std::filesystem::path& key);

// One or more certificates, in PEM.
absl::StatusOr<std::string> ReadTlsAuthorities(const std::filesystem::path& path);

}  // namespace kcd
