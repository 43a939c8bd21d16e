#include "cache/remote_settings.h"

#include <set>

#include "base/sha256.h"

namespace kcd {

std::string RemoteSettings::Trust() const {
  if (address.host.empty()) return "";
  Sha256 trust;
  if (secrets.empty()) {
    trust.AddField("writers").AddField(address.Url()).AddField(prefix);
  } else {
    trust.AddField("signers");
    for (const std::string& secret : std::set(secrets.begin(), secrets.end()))
      trust.AddField(secret);
  }
  return Hex(trust.Finish());
}

}  // namespace kcd
