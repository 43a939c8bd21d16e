#include "kernels/plan/knobs.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace kcd {
namespace {

constexpr size_t kMaxConfigurationBytes = 256;

std::string_view TakeWhile(std::string_view& text, bool (*belongs)(unsigned char)) {
  const std::string_view taken(text.begin(), std::ranges::find_if_not(text, belongs));
  text.remove_prefix(taken.size());
  return taken;
}

bool Parts(unsigned char c) { return absl::ascii_isspace(c) || c == ',' || c == ';'; }

}  // namespace

absl::StatusOr<Knobs> Knobs::Parse(std::string_view configuration) {
  if (configuration.size() > kMaxConfigurationBytes) {
    return InvalidArgument("configuration: it has {} bytes, and the limit is {}",
                           configuration.size(), kMaxConfigurationBytes);
  }
  Knobs knobs;
  for (std::string_view rest = configuration; TakeWhile(rest, Parts), !rest.empty();) {
    const std::string_view item = rest;
    const std::string_view name =
        TakeWhile(rest, [](unsigned char c) { return c != '=' && !Parts(c); });
    TakeWhile(rest, absl::ascii_isspace);
    const bool assigns = TakeWhile(rest, [](unsigned char c) { return c == '='; }).size() == 1;
    TakeWhile(rest, absl::ascii_isspace);
    const std::string_view digits = TakeWhile(rest, [](unsigned char c) { return !Parts(c); });
    int64_t value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (name.empty() || !assigns || error != std::errc() || end != digits.data() + digits.size()) {
      return InvalidArgument(
          "configuration: {} is not NAME=INTEGER; write it as `kcdctl tune` prints it, such as "
          "`runs_per_thread=4`",
          Quoted(item.substr(0, item.size() - rest.size())));
    }
    if (!knobs.chosen_.emplace(name, value).second) {
      return InvalidArgument("configuration: {} is set twice; keep one", Quoted(name));
    }
  }
  return knobs;
}

int Knobs::Choose(const std::string& name, std::span<const int> values) {
  if (std::ranges::count(declared_, name, &Knob::name) == 0) {
    std::vector<int>& distinct = declared_.emplace_back(Knob{name}).values;
    for (const int value : values) {
      if (std::ranges::count(distinct, value) == 0) distinct.push_back(value);
    }
  }
  const auto chosen = chosen_.find(name);
  if (chosen == chosen_.end()) return values.front();
  if (std::ranges::count(values, chosen->second) > 0) return static_cast<int>(chosen->second);
  const Knob& knob = *std::ranges::find(declared_, name, &Knob::name);
  refusal_.Update(InvalidArgument("configuration: `{}` cannot be {} in this kernel; choose from {}",
                                  name, chosen->second, absl::StrJoin(knob.values, ", ")));
  return values.front();
}

bool Knobs::TakeSwitch(const std::string& name) {
  const auto given = chosen_.extract(name);
  if (given && given.mapped() != 0 && given.mapped() != 1) Refuse("`" + name + "` is 0 or 1");
  return given && given.mapped() == 1;
}

void Knobs::Refuse(std::string_view reason) {
  refusal_.Update(InvalidArgument("configuration: {}; choose other values", reason));
}

absl::Status Knobs::Check() const {
  KCD_RETURN_IF_ERROR(refusal_);
  std::vector<std::string> names;
  names.reserve(declared_.size());
  for (const Knob& knob : declared_) names.push_back(knob.name);
  for (const auto& [name, value] : chosen_) {
    if (std::ranges::count(names, name) > 0) continue;
    std::string cure = DidYouMean(name, names);
    if (cure.empty()) {
      cure = names.empty() ? "; it has none, so leave `configuration` out"
                           : "; it has " + absl::StrJoin(names, ", ");
    }
    return InvalidArgument("configuration: this kernel has no knob {}{}", Quoted(name), cure);
  }
  return absl::OkStatus();
}

}  // namespace kcd
