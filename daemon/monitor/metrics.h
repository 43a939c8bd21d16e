#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "daemon/runtime/clock.h"
#include "daemon/settings/listen_address.h"
#include "kcd/v1/service.pb.h"

namespace kcd {

// What Prometheus scrapes (kcd/v1/service.proto lists it). Any thread may count.
class Metrics {
 public:
  using StatusSource = std::function<std::optional<v1::GetStatusResponse>()>;

  Metrics();
  ~Metrics();

  // Each `result` is one of a few fixed words.
  void CountCall(const std::string& result);
  void CountCompile(const std::string& result, Clock::duration queued, Clock::duration ran);

  // Serves /metrics on threads of its own, which call `status`. Returns the port.
  absl::StatusOr<int> Expose(const ListenAddress& address, StatusSource status);
  // Waits for the scrapes under way.
  void Hide();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kcd
