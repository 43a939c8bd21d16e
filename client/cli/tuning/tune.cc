#include "client/cli/tuning/tune.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "base/text.h"
#include "client/cli/support/output.h"
#include "client/cli/support/trial.h"
#include "client/cpp/client.h"
#include "client/cpp/tuning/calls.h"
#include "client/cpp/tuning/tuner.h"
#include "proto/support/artifact_file.h"
#include "proto/support/target.h"

namespace kcd::cli {
namespace {

using Records = std::vector<v1::TuningRecord>;

std::string Shown(const std::string& configuration) {
  return configuration.empty() ? "default" : Printable(configuration);
}

std::string Time(double seconds) {
  if (seconds == 0) return "-";
  return seconds < 1e-3 ? fmt::format("{:.2f} us", seconds * 1e6)
                        : fmt::format("{:.3f} ms", seconds * 1e3);
}

std::string SpeedUp(double seconds, double default_seconds) {
  return seconds > 0 ? fmt::format("{:.2f}x", default_seconds / seconds) : "-";
}

nlohmann::ordered_json ToJson(const v1::TuningRecord& record) {
  return {{"key", record.key()},
          {"device", record.device()},
          {"description", record.description()},
          {"configuration", record.configuration()},
          {"seconds", record.seconds()},
          {"default_seconds", record.default_seconds()},
          {"published", record.published()}};
}

void PrintReport(const client::TuneReport& report, const TuneFlags& flags) {
  const v1::TuningRecord& record = report.record;
  const std::string file = Printable(flags.run.file);
  if (flags.json) {
    nlohmann::ordered_json line = ToJson(record);
    line["file"] = file;
    line["candidates"] = nlohmann::json::array();
    for (const auto& [configuration, dropped, seconds] : report.candidates) {
      nlohmann::ordered_json& entry = line["candidates"].emplace_back();
      entry["configuration"] = configuration;
      dropped.empty() ? entry["seconds"] = seconds : entry["dropped"] = Printable(dropped);
    }
    fmt::print("{}\n", line.dump(-1, ' ', /*ensure_ascii=*/true));
    return;
  }
  for (const auto& [configuration, dropped, seconds] : report.candidates) {
    fmt::print("{:>11}  {:>6}  {}{}\n", Time(seconds), SpeedUp(seconds, record.default_seconds()),
               Shown(configuration), dropped.empty() ? "" : " is dropped: " + Printable(dropped));
  }
  std::string verdict = "nothing is clearly faster than the default";
  if (!record.configuration().empty()) {
    verdict = fmt::format("{} is {} as fast as the default", Printable(record.configuration()),
                          SpeedUp(record.seconds(), record.default_seconds()));
  }
  fmt::print("{} on {}: {}{}\n", file, Printable(record.device()), verdict,
             report.candidates.empty() ? " (tuned before; --again times it anew)" : "");
}

absl::Status TuneTrial(const std::shared_ptr<client::Connection>& connection, const Trial& trial,
                       const TuneFlags& flags) {
  client::Operands operands{.words = trial.words};
  for (const client::BoundPlan::Tensor& tensor : trial.binding.bound().tensors) {
    operands.layouts.push_back(tensor.passed ? std::optional(tensor.layout) : std::nullopt);
  }
  KCD_ASSIGN_OR_RETURN(const auto layers, client::Client::Create(connection));
  KCD_ASSIGN_OR_RETURN(const auto kernel, layers.Load(EncodeArtifact(trial.artifact)));
  KCD_ASSIGN_OR_RETURN(
      client::TuneReport report,
      layers.Tune(*kernel, trial.binding.device().ordinal, operands, {.again = flags.again}, {}));
  if (!report.skipped.empty()) {
    return FailedPrecondition("{} is not tuned, since {}", Printable(flags.run.file),
                              report.skipped);
  }
  absl::Status kept = At("the result is not kept", report.stored);
  if (flags.publish && kept.ok()) {
    kept = client::StoreTuningRecords(*connection, {report.record}, /*publish=*/true, {});
    report.record.set_published(kept.ok());
  }
  PrintReport(report, flags);
  return kept;
}

void PrintRecords(const Records& records, bool json) {
  constexpr std::string_view kRow = "{:<12}  {:<8}  {:>6}  {} on {}\n{:32}{}\n";
  for (const v1::TuningRecord& record : records) {
    if (json) {
      fmt::print("{}\n", ToJson(record).dump(-1, ' ', /*ensure_ascii=*/true));
      continue;
    }
    fmt::print(kRow, Printable(record.key().substr(0, 12)), record.published() ? "everyone" : "you",
               SpeedUp(record.seconds(), record.default_seconds()), Shown(record.configuration()),
               Printable(record.device()), "", Printable(record.description()));
  }
}

// The caller's own or, with --publish, the published ones.
absl::StatusOr<Records> ToForget(Records records, const TuneFlags& flags) {
  std::erase_if(records, [&](const auto& record) { return record.published() != flags.publish; });
  Records chosen;
  for (const std::string& given : flags.forget) {
    const std::string start = absl::AsciiStrToLower(absl::StripAsciiWhitespace(given));
    const size_t before = chosen.size();
    std::ranges::copy_if(records, std::back_inserter(chosen), [&](const v1::TuningRecord& record) {
      return start == "all" || (!start.empty() && record.key().starts_with(start));
    });
    if (start == "all")
      return Records(chosen.begin() + static_cast<ptrdiff_t>(before), chosen.end());
    if (chosen.size() == before) {
      return InvalidArgument("no key of {} starts with {}; see `kcdctl tune --list`{}",
                             flags.publish ? "a published record" : "your own records",
                             Quoted(given),
                             flags.publish ? "" : ", and add --publish for one of everyone's");
    }
    for (const v1::TuningRecord& record : std::span(chosen).subspan(before)) {
      if (record.key() == chosen.back().key()) continue;
      return InvalidArgument("several keys start with {}; give more of one", Quoted(given));
    }
  }
  return chosen;
}

}  // namespace

absl::Status Tune(const std::shared_ptr<client::Connection>& connection, const TuneFlags& flags) {
  if (!flags.run.file.empty()) {
    if (!flags.run.target.empty()) {
      KCD_RETURN_IF_ERROR(At("--target", ParseTarget(flags.run.target).status()));
    }
    return WithTrial(connection, flags.run, "tune",
                     [&](const Trial& trial) { return TuneTrial(connection, trial, flags); });
  }

  KCD_ASSIGN_OR_RETURN(Records records, client::ListTuningRecords(*connection, {}));
  const char* outcome = "in all";
  if (!flags.forget.empty()) {
    outcome = "forgotten";
    KCD_ASSIGN_OR_RETURN(records, ToForget(std::move(records), flags));
    for (v1::TuningRecord& record : records) record.set_withdrawn(true);
  } else if (flags.publish) {
    outcome = "published";
    std::erase_if(records, std::mem_fn(&v1::TuningRecord::published));
    for (v1::TuningRecord& record : records) record.set_published(true);
  }
  if (!flags.list) {
    KCD_RETURN_IF_ERROR(client::StoreTuningRecords(*connection, records, flags.publish, {}));
  }
  PrintRecords(records, flags.json);
  if (!flags.json) {
    fmt::print("{} record{} {}\n", records.size(), records.size() == 1 ? "" : "s", outcome);
  }
  return absl::OkStatus();
}

}  // namespace kcd::cli
