// The choices that a planner leaves open to tuning, and a request's answers to them.

#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace kcd {

struct Knob {
  std::string name;
  // The values are distinct, and the first is the default.
  std::vector<int> values;
};

class Knobs {
 public:
  // Reads CompileKernelRequest.configuration.
  static absl::StatusOr<Knobs> Parse(std::string_view configuration);

  // See PlanBuilder::Choose and PlanBuilder::RefuseConfiguration.
  int Choose(const std::string& name, std::span<const int> values);
  void Refuse(std::string_view reason);
  // Whether the configuration sets `name` to 1. It is no knob, so tuning never tries it.
  bool TakeSwitch(const std::string& name);

  // Fails if the planner refused the configuration, or did not take all of it. Call it once the
  // planner is done.
  absl::Status Check() const;

  // The knobs, in the order in which the planner declared them.
  const std::vector<Knob>& declared() const { return declared_; }

 private:
  std::map<std::string, int64_t, std::less<>> chosen_;
  std::vector<Knob> declared_;
  absl::Status refusal_;
};

}  // namespace kcd
