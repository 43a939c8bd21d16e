#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "cache/redis_address.h"

namespace kcd {

struct RemoteSettings {
  // Its `host` is empty where there is no remote cache.
  RedisAddress address;
  // Starts the name of every key.
  std::string prefix;
  bool read_only = false;
  // The first signs what is written, and what is read must be signed with any. May be empty.
  std::vector<std::string> secrets;
  // For each exchange that a caller waits for.
  std::chrono::nanoseconds timeout{};
  // How long a lease outlives its holder.
  std::chrono::nanoseconds lease{};
  // How long a published entry is kept. Zero for ever.
  std::chrono::nanoseconds ttl{};

  // Names those who could have written an entry that is accepted: the holders of the secrets, or
  // without any, whoever can write to the server. It is empty where there is no remote cache, and
  // otherwise hexadecimal. What a host keeps of the remote cache is good only under the same one.
  std::string Trust() const;
};

}  // namespace kcd
