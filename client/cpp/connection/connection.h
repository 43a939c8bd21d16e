// Finds a daemon, starts one if need be, and sends calls until they are answered.
//
// A call is sent again for 30 s, and at least 5 times. An address where nothing listens is tried
// for 1 s, or for 30 s if it has answered before. A frozen daemon is noticed within 10 s while
// connecting, and 20 s in a call. The client then turns from the system service to its own daemon,
// replaces its own, or fails with the daemon's pid. Time in which the client itself is suspended
// does not count.

#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "base/status.h"
#include "client/cpp/common/compiler.h"
#include "client/cpp/common/options.h"
#include "client/cpp/connection/channel.h"
#include "kcd/v1/service.pb.h"

namespace kcd::client {

// Any thread may use it, and so may a forked process. It connects at the first call.
// UNAVAILABLE means that there is no daemon.
class Connection {
 public:
  // INVALID_ARGUMENT for a malformed address.
  static absl::StatusOr<std::shared_ptr<Connection>> Create(Options options);

  explicit Connection(Options options) : options_(std::move(options)) {}

  // The client's options, with the address in its normal form.
  const Options& options() const { return options_; }

  // The response holds an artifact: a compile that fails is an error, with the log. The call is
  // sent again if the daemon goes away or is too busy. Warnings also go to `hooks`.
  absl::StatusOr<v1::CompileKernelResponse> Compile(v1::CompileKernelRequest request,
                                                    const Hooks& hooks);

  // The daemon that Compile would try first, or with `prefer_own` the user's own where both it and
  // the system service run. It starts none, and waits for none to start.
  absl::StatusOr<std::shared_ptr<Channel>> Running(bool prefer_own) const;
  // The daemon that Compile would try first, which it starts if need be.
  absl::StatusOr<std::shared_ptr<Channel>> Reach() const;
  // The daemon that last answered Compile, or null. It may have gone since.
  std::shared_ptr<Channel> LastUsed();

 private:
  // A channel that is kept between calls, and dropped when it fails.
  struct Route {
    std::mutex mutex;
    std::shared_ptr<Channel> channel;
    std::chrono::steady_clock::time_point connected_at;
    // Valid while a thread connects. The others wait for it, so that a process makes one
    // connection.
    std::shared_future<absl::StatusOr<std::shared_ptr<Channel>>> connecting;
    std::thread::id connector;
    std::atomic<bool> ever_connected = false;
    // A daemon that was found frozen is not tried again before this time.
    std::atomic<std::chrono::steady_clock::time_point> skipped_until{};
  };

  using Answer = absl::StatusOr<v1::CompileKernelResponse>;

  // The route's channel, after calling `connect` if it has none.
  template <class Connect>
  static absl::StatusOr<std::shared_ptr<Channel>> Open(Route& route, const Connect& connect,
                                                       const Hooks& hooks);

  Answer Send(Route& route, const std::shared_ptr<Channel>& channel,
              const v1::CompileKernelRequest& request, const Hooks& hooks);

  std::string SystemAddress() const { return "unix:" + options_.system_socket.string(); }
  absl::StatusOr<std::shared_ptr<Channel>> ConnectMain(const Hooks& hooks) const;
  std::optional<Answer> AskSystemService(const v1::CompileKernelRequest& request,
                                         const Hooks& hooks);
  Answer AskUntilAnswered(const v1::CompileKernelRequest& request, const Hooks& hooks);

  const Options options_;
  Route system_;
  // To the given address, or else to the user's own daemon.
  Route main_;
  std::atomic<Route*> last_used_ = nullptr;
};

// A compiler that asks the daemon directly, through none of the client's layers.
Compiler CompilerOn(std::shared_ptr<Connection> connection);

}  // namespace kcd::client
