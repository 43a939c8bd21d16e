#include "daemon/monitor/timeline.h"

#include <algorithm>

namespace kcd {

void Timeline::Record(std::string_view track, std::string_view name, Clock::time_point start,
                      std::string_view detail) {
  Span span{.start = start};
  track.copy(span.track.data(), span.track.size() - 1);
  name.copy(span.name.data(), span.name.size() - 1);
  detail.copy(span.detail.data(), span.detail.size() - 1);
  const std::lock_guard lock(mutex_);
  span.end = Clock::now();
  if (spans_.size() < kKept) {
    spans_.push_back(span);
  } else {
    spans_[oldest_] = span;
    oldest_ = (oldest_ + 1) % kKept;
  }
}

void Timeline::Describe(v1::GetTraceResponse& trace) const {
  std::unique_lock lock(mutex_);
  std::vector<Span> spans(spans_.size());
  std::ranges::rotate_copy(spans_, spans_.begin() + static_cast<ptrdiff_t>(oldest_), spans.begin());
  lock.unlock();
  const auto micros = [this](Clock::time_point time) {
    return std::chrono::duration_cast<std::chrono::microseconds>(time - origin_).count();
  };
  for (const Span& span : spans) {
    v1::Span& described = *trace.add_spans();
    described.set_track(span.track.data());
    described.set_name(span.name.data());
    described.set_detail(span.detail.data());
    described.set_start_micros(micros(span.start));
    described.set_duration_micros(micros(span.end) - micros(span.start));
  }
}

}  // namespace kcd
