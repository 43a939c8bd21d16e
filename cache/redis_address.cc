#include "cache/redis_address.h"

#include <uriparser/Uri.h>

#include <algorithm>
#include <memory>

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

absl::StatusOr<std::string> Unescape(std::string text) {
  const auto expected = std::ssize(text) - 2 * std::ranges::count(text, '%');
  text.resize(uriUnescapeInPlaceA(text.data()) - text.data());
  // The library leaves a % that starts no escape as it is.
  if (std::ssize(text) == expected) return text;
  return InvalidArgument("a % in the user or the password must be written %25");
}

std::string TextOf(const UriTextRangeA& part) { return {part.first, part.afterLast}; }

}  // namespace

std::string RedisAddress::Url() const {
  return fmt::format("{}://{}{}:{}{}", tls ? "rediss" : "redis",
                     user.empty() ? "" : Printable(user) + ":...@",
                     host.find(':') == std::string::npos ? host : "[" + host + "]", port,
                     database == 0 ? "" : fmt::format("/{}", database));
}

absl::StatusOr<RedisAddress> ParseRedisUrl(std::string_view url) {
  std::string text(absl::StripAsciiWhitespace(std::string(url)));
  const size_t mark = text.find("://");
  const std::string scheme = absl::AsciiStrToLower(text.substr(0, mark));
  RedisAddress address;
  address.tls = scheme == "rediss" || scheme == "valkeys";
  if (mark == text.npos || (!address.tls && scheme != "redis" && scheme != "valkey")) {
    return Malformed("this is not a Redis URL");
  }

  // RFC 3986 allows no bare @ or / in a password. kcd does, so the parser must not see the log-in.
  if (const size_t start = mark + 3, at = text.rfind('@'); at != text.npos) {
    const std::string log_in = text.substr(start, at - start);
    const size_t colon = log_in.find(':');
    const bool has_user = colon != log_in.npos;
    KCD_ASSIGN_OR_RETURN(address.user, Unescape(log_in.substr(0, has_user ? colon : 0)));
    KCD_ASSIGN_OR_RETURN(address.password, Unescape(log_in.substr(has_user ? colon + 1 : 0)));
    text.erase(start, log_in.size() + 1);
  }

  UriUriA uri;
  if (uriParseSingleUriA(&uri, text.c_str(), nullptr) != URI_SUCCESS) {
    return Malformed("the host, the port or the database is malformed");
  }
  const std::unique_ptr<UriUriA, decltype(&uriFreeUriMembersA)> owner(&uri, uriFreeUriMembersA);
  if (uri.query.first || uri.fragment.first) return Malformed("the URL takes no options");
  address.host = TextOf(uri.hostText);
  if (address.host.empty() || address.host.find(',') != text.npos) {
    return Malformed("the URL must name one host");
  }
  if (uri.portText.first) {
    const absl::StatusOr<size_t> port = ParseCount(TextOf(uri.portText), 1, UINT16_MAX);
    if (!port.ok()) return Malformed("the port must be from 1 to 65535");
    address.port = static_cast<uint16_t>(*port);
  }
  if (const auto* path = uri.pathHead; path && (path->next || !TextOf(path->text).empty())) {
    const absl::StatusOr<size_t> database = ParseCount(TextOf(path->text), 0, INT32_MAX);
    if (path->next || !database.ok()) return Malformed("the database must be a number");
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
