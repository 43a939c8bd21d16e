#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace kcd {

// Measures a wait, without the time for which this process was suspended. A job that is suspended
// together with what it waits for must not find its time limits spent when it resumes.
//
// A process cannot see that it was suspended, except as a gap between two readings. So read the
// clock at least every kLongestStep: a longer gap counts as only that much.
class AwakeClock {
 public:
  using Duration = std::chrono::steady_clock::duration;
  static constexpr std::chrono::milliseconds kLongestStep{300};

  // The time since its construction.
  Duration Read() {
    const auto now = std::chrono::steady_clock::now();
    return total_ += std::min<Duration>(now - std::exchange(last_, now), kLongestStep);
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  Duration total_{};
};

}  // namespace kcd
