// Talking to Redis. hiredis writes the commands and reads the replies, and Boost.Asio carries them:
// hiredis's own connections block while a name is resolved, and before 1.0 have no TLS.

#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cache/redis_address.h"

namespace kcd {

// The thread on which the links to one server work. Its tasks must not block.
class RedisThread {
 public:
  // For TLS it reads the system's authorities, which can take longer than an answer may.
  explicit RedisThread(RedisAddress address);
  ~RedisThread();

  // From any thread.
  void Post(std::function<void()> task);
  void After(std::chrono::nanoseconds delay, std::function<void()> task);

  // No task runs once this has returned. Call it before destroying a link.
  void Stop();

 private:
  friend class RedisLink;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

struct RedisReply {
  enum class Kind { kNil, kText, kNumber, kError };
  Kind kind = Kind::kNil;
  // Of kText and kError.
  std::string text;
};

// One connection, which is made when it is needed and again after it breaks. Exchanges are
// pipelined, and answered in order. For its RedisThread.
class RedisLink {
 public:
  using Command = std::vector<std::string_view>;
  // Gets a reply for each command, or why there is none. Called once, and never from within Send.
  using Done = std::function<void(absl::StatusOr<std::vector<RedisReply>>)>;

  // `window` exchanges are under way at once. The time of others starts when their turn comes, so a
  // burst is not taken for a slow server. They fail with the first that does, so none waits long
  // for a silent one.
  //
  // A reply that passes `max_reply_bytes` breaks the connection, as does one that is a list.
  RedisLink(RedisThread& thread, size_t window, size_t max_reply_bytes);
  ~RedisLink();

  // `limit` includes any time that connecting takes. Commands that pass it may yet be carried out.
  void Send(const std::vector<Command>& commands, std::chrono::nanoseconds limit, Done done);

  // Drops the connection, and fails all that waits for it.
  void Reset(const absl::Status& why);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kcd
