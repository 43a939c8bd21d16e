#pragma once

#include <algorithm>
#include <chrono>

namespace kcd {

// Decides when to stop asking a server that fails, and how long to leave it alone. It reads no
// clock. For one thread.
class Breaker {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr int kFailuresToOpen = 2;
  static constexpr std::chrono::milliseconds kFirstPause{500};
  static constexpr std::chrono::milliseconds kLongestPause{30'000};

  bool open() const { return open_; }

  // Returns whether this opens it. Exchanges that were under way together count as one failure, so
  // a single stall opens nothing, however busy the moment.
  bool Fail(Clock::time_point began, Clock::time_point now) {
    if (open_ || began < last_failure_) return false;
    last_failure_ = now;
    open_ = ++failures_ >= kFailuresToOpen;
    return open_;
  }

  void Succeed() {
    if (open_) return;
    failures_ = 0;
    pause_ = kFirstPause;
  }

  // How long to wait before the next probe. Only real work that succeeds shortens it again, since a
  // server may pass probes and fail all else.
  Clock::duration NextPause() {
    const std::chrono::milliseconds pause = pause_;
    pause_ = std::min(2 * pause_, kLongestPause);
    return pause;
  }

  // After a probe that succeeded.
  void Close() {
    open_ = false;
    failures_ = 0;
  }

 private:
  bool open_ = false;
  int failures_ = 0;
  Clock::time_point last_failure_;
  std::chrono::milliseconds pause_ = kFirstPause;
};

}  // namespace kcd
