#include "daemon/settings/listen_address.h"

#include "base/text.h"
#include "base/units.h"
#include "base/unix_socket.h"

namespace kcd {

absl::StatusOr<ListenAddress> ParseListenAddress(std::string_view text) {
  if (text.starts_with("unix:") || text.starts_with('/')) {
    if (!text.starts_with('/')) text.remove_prefix(text.starts_with("unix:///") ? 7 : 5);
    if (text.empty()) return InvalidArgument("a path must follow unix:");
    KCD_RETURN_IF_ERROR(UnixAddress(text).status());
    return ListenAddress{.path = text};
  }
  const size_t colon = text.rfind(':');
  if (colon == text.npos || colon == 0 || !ParseCount(text.substr(colon + 1), 0, 65535).ok()) {
    return InvalidArgument("{} is not an address; write unix:PATH or HOST:PORT", Quoted(text));
  }
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  return ListenAddress{.host = std::string(host), .port = std::string(text.substr(colon + 1))};
}

}  // namespace kcd
