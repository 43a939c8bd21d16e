#include <random>
#include <set>

#include "client/cpp/tuning/key.h"
#include "client/cpp/tuning/records.h"
#include "client/cpp/tuning/selection.h"
#include "kernels/candidates.h"
#include "kernels/planner.h"
#include "proto/support/request_file.h"
#include "tests/support/test.h"

namespace kcd::client {
namespace {

using Sizes = std::vector<int64_t>;

// Each turn takes its candidate's cost, by a clock that slows by `drift` a turn, give or take
// `noise`.
size_t WinnerOf(const std::vector<double>& costs, double drift, double noise, unsigned seed) {
  std::mt19937 random(seed);
  double clock = 1;
  const TimeRound round = [&](std::span<const size_t> order) {
    std::vector<double> seconds;
    for (const size_t candidate : order) {
      const double luck = 1 + noise * std::uniform_real_distribution(-1.0, 1.0)(random);
      seconds.push_back(costs[candidate] * (clock *= 1 + drift) * luck);
    }
    return seconds;
  };
  return SelectFastest(costs.size(), round)->winner;
}

TEST_CASE("The fastest candidate wins although the clock drifts either way") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    for (const double drift : {-0.01, 0.0, 0.01}) {
      CHECK(WinnerOf({1, 1.3, 1, 2, 0.97, 1.05, 0.9, 1}, drift, 0.02, seed) == 6);
    }
  }
}

TEST_CASE("Among many close candidates the fastest wins, and few run every round") {
  std::vector<double> costs(kMaxCandidates);
  for (size_t i = 0; i < costs.size(); ++i) costs[i] = 1 + 0.001 * static_cast<double>(i);
  for (unsigned seed = 0; seed < 100; ++seed) {
    std::vector<double> field = costs;
    const size_t fastest = 1 + seed % (field.size() - 1);
    field[fastest] = 0.93;
    CHECK(WinnerOf(field, seed % 2 ? 0.003 : -0.003, 0.02, seed) == fastest);
  }
  size_t turns = 0;
  const TimeRound round = [&](std::span<const size_t> order) {
    turns += order.size();
    std::vector<double> seconds;
    for (const size_t candidate : order) seconds.push_back(costs[candidate]);
    return seconds;
  };
  CHECK(SelectFastest(costs.size(), round)->winner == 0);
  CHECK(turns < 3 * costs.size());
}

TEST_CASE("Neither drift nor luck lets a slower candidate or a slight gain displace the default") {
  std::vector<double> costs(kMaxCandidates, 1.01);
  costs[0] = 1;
  for (unsigned seed = 0; seed < 100; ++seed) {
    for (const double drift : {-0.01, 0.0, 0.01}) CHECK(WinnerOf(costs, drift, 0.04, seed) == 0);
  }
  CHECK(WinnerOf({1, 0.99}, 0, 0, 0) == 0);
  CHECK(WinnerOf({1}, 0, 0, 0) == 0);
  CHECK(WinnerOf({0, 0}, 0, 0, 0) == 0);
}

v1::CompileKernelRequest Softmax(const std::string& shape) {
  return *ParseRequest(
      R"(target: "sm_90a" tensors { name: "x" dtype: "float32" shape: )" + shape +
      R"(} reduction { code: "out = x / sum(x - amax(x)) * 2" outputs: "out" dims: 1 })");
}

TEST_CASE("Candidates start with the default, are bounded, and are all different kernels") {
  for (const char* shape : {"[4, 100]", "[64, 5000]", "[3, 70000]", "[2, 9000000]"}) {
    v1::CompileKernelRequest request = Softmax(shape);
    const std::vector<std::string> candidates = *ListCandidates(request);
    REQUIRE(candidates.size() > 1);
    CHECK(candidates.size() <= kMaxCandidates);
    CHECK(candidates[0].empty());
    std::set<std::string> kernels;
    for (const std::string& candidate : candidates) {
      request.set_configuration(candidate);
      v1::Artifact artifact = PlanKernel(request).value().artifact;
      artifact.clear_provenance();
      CHECK(kernels.insert(artifact.SerializeAsString()).second);
    }
  }
}

TEST_CASE(
    "A configuration is read however it is spaced, and a wrong one is refused with its cure") {
  v1::CompileKernelRequest request = Softmax("[3, 70000]");
  const auto plan = [&](const std::string& configuration) {
    request.set_configuration(configuration);
    const auto planned = PlanKernel(request);
    return planned.ok() ? planned->artifact.plan().SerializeAsString()
                        : std::string(Message(planned.status()));
  };
  const std::string chosen = plan("most_runs_per_thread=2 stash_kib=0");
  CHECK(chosen != plan(""));
  CHECK(chosen == plan(" stash_kib = 0,\r\n\tmost_runs_per_thread=2; "));
  CHECK(plan("stash_kib=64") == plan(""));
  for (const auto& [configuration, words] : std::vector<std::pair<std::string, std::string>>{
           {"stash_kb=0", "no knob `stash_kb`; did you mean `stash_kib`?"},
           {"stash_kib=33", "`stash_kib` cannot be 33 in this kernel; choose from 64, 32, 16, 0"},
           {"stash_kib=0 stash_kib=0", "`stash_kib` is set twice"},
           {"stash_kib", "is not NAME=INTEGER"},
           {"stash_kib=1.5", "is not NAME=INTEGER"},
           {"stash_kib==0", "is not NAME=INTEGER"},
           {"=0", "is not NAME=INTEGER"},
           {"stash_kib=99999999999999999999", "is not NAME=INTEGER"},
           {std::string(300, ' '), "the limit is 256"}}) {
    INFO(plan(configuration));
    CHECK(plan(configuration).find(words) != std::string::npos);
  }
}

TEST_CASE("Operands are of one class if they differ only within powers of two") {
  const v1::Artifact artifact = PlanKernel(Softmax("[4, 100]")).value().artifact;
  const auto key = [&](const Sizes& sizes, const Sizes& strides = {}, uint64_t address = 256) {
    const std::vector<TensorArgument> tensors = {{"x", "float32", address, sizes, strides}};
    return TuningKey(artifact, "sm_90a", *MatchOperands(artifact.plan(), tensors, {}));
  };
  const std::string usual = key({64, 1024});
  CHECK(key({33, 513}) == usual);
  CHECK(key({64, 1024}, {2000, 1}, 16) == usual);
  const std::set<std::string> others = {usual,
                                        key({32, 1024}),
                                        key({64, 1025}),
                                        key({64, 1024}, {1, 64}),
                                        key({64, 1024}, {0, 1}),
                                        key({64, 1024}, {2048, 2}),
                                        key({64, 1024}, {}, 4)};
  CHECK(others.size() == 7);
}

TEST_CASE("A record that is in use stays, and a kernel sees only those that came before it") {
  const auto add = [](const char* key, const char* configuration, Origin origin) {
    v1::TuningRecord record;
    record.set_key(key);
    record.set_device("GPU");
    record.set_configuration(configuration);
    AddTuningRecords({record}, origin);
    return TuningEpoch();
  };
  const auto use = [](const char* key, uint64_t epoch) {
    const auto record = UseTuningRecord(key, "GPU", epoch);
    return record ? record->configuration() : "none";
  };
  const uint64_t first = add("a", "daemon's", Origin::kDaemon);
  add("unused", "daemon's", Origin::kDaemon);
  CHECK(use("a", add("a", "published", Origin::kDaemon)) == "daemon's");
  CHECK(use("a", add("a", "bundle's", Origin::kBundle)) == "daemon's");
  CHECK(use("a", add("a", "own", Origin::kThisProcess)) == "own");
  CHECK(use("a", first) == "daemon's");
  add("b", "daemon's", Origin::kDaemon);
  CHECK(use("b", first) == "none");
  CHECK(use("b", add("b", "bundle's", Origin::kBundle)) == "bundle's");
  CHECK(UsedTuningRecords().size() == 2);
}

}  // namespace
}  // namespace kcd::client
