#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/certificates.h"
#include "base/status.h"

namespace kcd {

// Where a Redis or Valkey server is, and how to log in to it.
struct RedisAddress {
  std::string host;
  uint16_t port = 6379;
  size_t database = 0;
  // Empty for the default user, and for no log-in.
  std::string user;
  std::string password;

  bool tls = false;
  // In PEM. Empty for the system's.
  std::string authorities;
  std::optional<TlsIdentity> identity;

  // With no password.
  std::string Url() const;
};

// redis://[[USER:]PASSWORD@]HOST[:PORT][/DATABASE], or rediss:// for TLS. valkey:// and valkeys://
// mean the same. An error repeats no part of `url`, since any might be a misplaced password.
absl::StatusOr<RedisAddress> ParseRedisUrl(std::string_view url);

// `text` without what lies between "://" and the last "@".
std::string HideLogIn(std::string_view text);

}  // namespace kcd
