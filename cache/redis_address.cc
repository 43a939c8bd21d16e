#include "cache/redis_address.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "base/text.h"
#include "base/units.h"

namespace kcd {
namespace {

absl::Status Malformed(std::string_view what) {
  return InvalidArgument(
      "{}; write redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE], or rediss:// "
      "for TLS",
      what);
}

absl::StatusOr<std::string> Unescape(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<uint8_t>(text[i]);
    if (byte == '%') {
      const char* digits = text.data() + i + 1;
      if (i + 3 > text.size() || std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) {
        return InvalidArgument("a % in the user or the password must be written %25");
      }
      i += 2;
    }
    plain += static_cast<char>(byte);
  }
  return plain;
}

absl::Status ParseHostAndPort(std::string_view text, RedisAddress& address) {
  const bool ipv6 = text.starts_with('[');
  const size_t end = text.find(ipv6 ? ']' : ':');
  if (ipv6 && end == text.npos) return Malformed("the [ is not closed");
  address.host = ipv6 ? text.substr(1, end - 1) : text.substr(0, end);
  const std::string_view marks = ipv6 ? ":.%" : ".-_";
  if (address.host.empty() || !std::ranges::all_of(address.host, [&](char c) {
        return absl::ascii_isalnum(c) || marks.find(c) != marks.npos;
      })) {
    return Malformed("the URL must name one host");
  }
  text.remove_prefix(address.host.size() + (ipv6 ? 2 : 0));
  if (text.empty()) return absl::OkStatus();
  const absl::StatusOr<size_t> port = ParseCount(text.substr(1), 1, UINT16_MAX);
  if (text[0] != ':' || !port.ok()) return Malformed("the port must be from 1 to 65535");
  address.port = static_cast<uint16_t>(*port);
  return absl::OkStatus();
}

}  // namespace

std::string RedisAddress::Url() const {
  return fmt::format("{}://{}{}:{}{}", tls ? "rediss" : "redis",
                     user.empty() ? "" : Printable(user) + ":...@",
                     host.find(':') == std::string::npos ? host : "[" + host + "]", port,
                     database == 0 ? "" : fmt::format("/{}", database));
}

absl::StatusOr<RedisAddress> ParseRedisUrl(std::string_view url) {
  const std::string trimmed(absl::StripAsciiWhitespace(std::string(url)));
  const size_t mark = trimmed.find("://");
  const std::string scheme = absl::AsciiStrToLower(trimmed.substr(0, mark));
  RedisAddress address;
  address.tls = scheme == "rediss" || scheme == "valkeys";
  if (mark == trimmed.npos || (!address.tls && scheme != "redis" && scheme != "valkey")) {
    return Malformed("this is not a Redis URL");
  }
  std::string_view rest = std::string_view(trimmed).substr(mark + 3);

  // The last @, so that a password need not escape one, nor a slash.
  if (const size_t at = rest.rfind('@'); at != rest.npos) {
    const std::string_view log_in = rest.substr(0, at);
    const size_t colon = log_in.find(':');
    const bool has_user = colon != log_in.npos;
    KCD_ASSIGN_OR_RETURN(address.user, Unescape(log_in.substr(0, has_user ? colon : 0)));
    KCD_ASSIGN_OR_RETURN(address.password, Unescape(log_in.substr(has_user ? colon + 1 : 0)));
    rest.remove_prefix(at + 1);
  }
  if (rest.find_first_of("?#") != rest.npos) return Malformed("the URL takes no options");
  const size_t slash = rest.find('/');
  KCD_RETURN_IF_ERROR(ParseHostAndPort(rest.substr(0, slash), address));
  if (slash != rest.npos && slash + 1 < rest.size()) {
    const absl::StatusOr<size_t> database = ParseCount(rest.substr(slash + 1), 0, INT32_MAX);
    if (!database.ok()) return Malformed("the database must be a number");
    address.database = *database;
  }
  return address;
}

std::string HideLogIn(std::string_view text) {
  const size_t mark = text.find("://");
  const size_t at = text.rfind('@');
  if (mark == text.npos || at == text.npos || at < mark) return std::string(text);
  return fmt::format("{}://...{}", text.substr(0, mark), text.substr(at));
}

}  // namespace kcd
