#include "proto/support/target.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/text.h"

namespace kcd {
namespace {

// Any number of two or three digits may be a GPU. Only a compiler knows which are.
constexpr int kLeastSpelled = 10;
constexpr int kGreatestSpelled = 999;
constexpr int kOldest = 75;
constexpr int kHopper = 90;
// As Cpu, after kNone.
constexpr std::array kHosts = {"host_x86_64", "host_x86_64_v2", "host_x86_64_v3", "host_x86_64_v4",
                               "host_aarch64"};

absl::StatusOr<Target> ParseHost(std::string name, std::string_view given) {
  if (name == "host" || name == "cpu") {
    if (ThisCpu() != Cpu::kNone) return Target{.cpu = ThisCpu()};
    return FailedPrecondition("the host target needs an x86-64 or AArch64 CPU");
  }
  std::ranges::replace(name, '-', '_');
  const auto* const found = std::ranges::find(kHosts, name);
  if (found != kHosts.end()) return Target{.cpu = static_cast<Cpu>(found - kHosts.begin() + 1)};
  return InvalidArgument("unknown target {}; use host, or one of {}", Quoted(given),
                         absl::StrJoin(kHosts, ", "));
}

}  // namespace

Cpu ThisCpu() {
#if defined(__x86_64__)
  // These count only what the operating system has turned on too.
#define KCD_HAS(feature) (__builtin_cpu_supports(feature) != 0)
  if (!KCD_HAS("sse4.2") || !KCD_HAS("ssse3") || !KCD_HAS("popcnt")) return Cpu::kX86;
  if (!KCD_HAS("avx2") || !KCD_HAS("fma") || !KCD_HAS("bmi") || !KCD_HAS("bmi2")) {
    return Cpu::kX86V2;
  }
  const bool avx512 =
      KCD_HAS("avx512bw") && KCD_HAS("avx512cd") && KCD_HAS("avx512dq") && KCD_HAS("avx512vl");
  return avx512 ? Cpu::kX86V4 : Cpu::kX86V3;
#undef KCD_HAS
#elif defined(__aarch64__)
  return Cpu::kAarch64;
#else
  return Cpu::kNone;
#endif
}

std::string Target::Name() const {
  if (IsHost()) return kHosts[static_cast<int>(cpu) - 1];
  return fmt::format("sm_{}{}", sm, exact ? "a" : "");
}

bool Target::RunsOn(Cpu level) const {
  return IsHost() && cpu <= level && (cpu == Cpu::kAarch64) == (level == Cpu::kAarch64);
}

bool Target::RunsOn(int device_sm) const {
  if (IsHost()) return false;
  return exact ? device_sm == sm : device_sm / 10 == sm / 10 && device_sm >= sm;
}

Target TargetForDevice(int device_sm) { return {.sm = device_sm, .exact = device_sm == kHopper}; }

absl::StatusOr<Target> ParseTarget(std::string_view text) {
  const std::string lower =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace({text.data(), text.size()}));
  if (lower.empty())
    return InvalidArgument("no target is given; name the GPU, such as sm_90a for an H100");

  if (lower.starts_with("host") || lower == "cpu") return ParseHost(lower, text);

  absl::string_view rest = lower;
  if (absl::ConsumePrefix(&rest, "sm")) absl::ConsumePrefix(&rest, "_");
  const bool exact = absl::ConsumeSuffix(&rest, "a");
  std::string digits(rest);
  if (digits.size() >= 3 && digits[digits.size() - 2] == '.') digits.erase(digits.size() - 2, 1);

  int sm = 0;
  const char* end = digits.data() + digits.size();
  if (std::from_chars(digits.data(), end, sm).ptr != end || sm < kLeastSpelled ||
      sm > kGreatestSpelled || (exact && sm < kHopper)) {
    return InvalidArgument(
        "unknown target {}; use host, or a GPU's architecture such as sm_80 or sm_90a, as `kcdctl "
        "status` lists them",
        Quoted(text));
  }
  if (sm < kOldest) {
    return InvalidArgument("the target {} is too old; kcd needs sm_{} or later", Quoted(text),
                           kOldest);
  }
  return Target{.sm = sm, .exact = exact || sm == kHopper};
}

}  // namespace kcd
