#pragma once

#include <array>
#include <mutex>
#include <string_view>
#include <vector>

#include "daemon/runtime/clock.h"
#include "kcd/v1/service.pb.h"

namespace kcd {

// The latest phases of calls and jobs, for GetTrace. Any thread may use it.
class Timeline {
 public:
  static constexpr size_t kKept = 20'000;

  Timeline() { spans_.reserve(kKept); }

  // A phase that ends now. Long texts are cut.
  void Record(std::string_view track, std::string_view name, Clock::time_point start,
              std::string_view detail);

  void Describe(v1::GetTraceResponse& trace) const;

 private:
  // Strings of their own would outlive the compiles around them, and fragment the heap.
  struct Span {
    std::array<char, 16> track;
    std::array<char, 32> name;
    std::array<char, 40> detail;
    Clock::time_point start;
    Clock::time_point end;
  };

  const Clock::time_point origin_ = Clock::now();
  mutable std::mutex mutex_;
  // A ring, once it is full.
  std::vector<Span> spans_;
  size_t oldest_ = 0;
};

}  // namespace kcd
