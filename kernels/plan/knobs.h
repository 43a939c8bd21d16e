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
  // The default first, and none twice.
  std::vector<int> values;
};

class Knobs {
 public:
  // Reads CompileKernelRequest.configuration.
  static absl::StatusOr<Knobs> Parse(std::string_view configuration);

  // See PlanBuilder::Choose and PlanBuilder::RefuseConfiguration.
  int Choose(const std::string& name, std::span<const int> values);
  void Refuse(std::string_view reason);

  // Once the planner is done: whether it took all of the configuration.
  absl::Status Check() const;

  // In the order in which the planner came to them.
  const std::vector<Knob>& declared() const { return declared_; }

 private:
  std::map<std::string, int64_t, std::less<>> chosen_;
  std::vector<Knob> declared_;
  absl::Status refusal_;
};

}  // namespace kcd
