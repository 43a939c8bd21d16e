#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/status.h"

namespace kcd {

// Either `path`, or `host` and `port`.
struct ListenAddress {
  std::filesystem::path path;
  std::string host;
  std::string port;
};

// "unix:PATH", "unix:///PATH", "/PATH", "HOST:PORT" or "[IPV6]:PORT".
absl::StatusOr<ListenAddress> ParseListenAddress(std::string_view text);

}  // namespace kcd
