// The certificates, keys and passwords that settings name. They are read once, at the start.

#pragma once

#include <filesystem>
#include <vector>

#include "daemon/settings/settings.h"

namespace kcd {

// Each is empty unless its setting was given.
struct CredentialFiles {
  std::filesystem::path tls_cert;
  std::filesystem::path tls_key;
  std::filesystem::path tls_client_ca;
  std::filesystem::path remote_password;
  std::filesystem::path remote_ca;
  std::filesystem::path remote_cert;
  std::vector<std::filesystem::path> remote_signing_keys;
};

// An error names the setting, and shows nothing of a secret.
absl::Status LoadCredentials(const CredentialFiles& files, Settings& settings);

}  // namespace kcd
