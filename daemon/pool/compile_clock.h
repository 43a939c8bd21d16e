#pragma once

#include <algorithm>
#include <utility>

#include "base/awake_clock.h"
#include "daemon/pool/process_usage.h"

namespace kcd {

// The time that counts towards a compile's limit, which is that in which its worker could run. It
// leaves out a suspension of the whole daemon, a stop of the worker, and waits for a CPU.
class CompileClock {
 public:
  using Duration = AwakeClock::Duration;

  explicit CompileClock(const ProcessUsage& at_start) : starved_before_(at_start.starved) {}

  // Call it at least every AwakeClock::kLongestStep.
  void Advance(const ProcessUsage& usage) {
    const Duration now = awake_.Read();
    const Duration step = now - std::exchange(last_, now);
    if (!usage.stopped) unstopped_ += step;
    stopped_for_ = usage.stopped ? stopped_for_ + step : Duration::zero();
    starved_ = std::max<Duration>(starved_, usage.starved - starved_before_);
  }

  Duration counted() const { return unstopped_ - starved_; }
  // Since the worker was last seen to be not stopped.
  Duration stopped_for() const { return stopped_for_; }

 private:
  AwakeClock awake_;
  Duration starved_before_;
  Duration last_{};
  Duration unstopped_{};
  Duration stopped_for_{};
  Duration starved_{};
};

}  // namespace kcd
