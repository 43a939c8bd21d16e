#include "kernels/candidates.h"

#include <algorithm>
#include <deque>
#include <set>

#include "base/sha256.h"
#include "kernels/planner.h"

namespace kcd {
namespace {

constexpr size_t kMostPlans = 8 * kMaxCandidates;

struct Attempt {
  std::string configuration;
  // The last knob that `configuration` sets. Only later ones are added, so each combination comes
  // once.
  std::string last;
  // The knobs of the attempt that this one extends, in case the planner refuses this one.
  std::vector<Knob> knobs;
};

Digest Identity(v1::Artifact artifact) {
  artifact.clear_provenance();
  return Sha256Of(artifact.SerializeAsString());
}

void Extend(const Attempt& attempt, std::deque<Attempt>& queue) {
  const std::vector<Knob>& knobs = attempt.knobs;
  const auto last = std::ranges::find(knobs, attempt.last, &Knob::name);
  for (auto knob = last == knobs.end() ? knobs.begin() : last + 1; knob != knobs.end(); ++knob) {
    for (const int value : std::span(knob->values).subspan(1)) {
      queue.push_back({fmt::format("{}{}{}={}", attempt.configuration,
                                   attempt.configuration.empty() ? "" : " ", knob->name, value),
                       knob->name, knobs});
    }
  }
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListCandidates(v1::CompileKernelRequest request,
                                                        const std::function<bool()>& cancelled) {
  std::vector<std::string> candidates;
  std::set<Digest> seen;
  std::deque<Attempt> queue(1);
  for (size_t plans = 0; !queue.empty() && plans < kMostPlans && candidates.size() < kMaxCandidates;
       ++plans) {
    if (cancelled && cancelled()) return absl::CancelledError();
    Attempt attempt = std::move(queue.front());
    queue.pop_front();
    request.set_configuration(attempt.configuration);
    absl::StatusOr<PlannedKernel> planned = PlanKernel(request);
    if (planned.ok()) {
      attempt.knobs = std::move(planned->knobs);
      if (seen.insert(Identity(std::move(planned->artifact))).second) {
        candidates.push_back(attempt.configuration);
      }
    } else if (plans == 0) {
      return planned.status();
    }
    // Another knob may make room for what was refused.
    Extend(attempt, queue);
  }
  return candidates;
}

}  // namespace kcd
