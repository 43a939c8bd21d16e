// `trace`: the daemon's spans in Chrome's trace event format.

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "client/cli/commands.h"

namespace kcd::cli {
namespace {

using Json = nlohmann::json;

// A viewer wants the spans of one thread to nest, so a track becomes a process, with as many
// threads as it has spans at once.
Json Events(std::vector<v1::Span> spans) {
  struct Track {
    size_t pid;
    // When each thread is free again.
    std::vector<uint64_t> ends;
  };
  std::map<std::string, Track> tracks;
  Json events = Json::array();
  std::ranges::sort(spans, {}, &v1::Span::start_micros);
  for (const v1::Span& span : spans) {
    const auto [known, added] = tracks.try_emplace(span.track(), Track{tracks.size() + 1});
    auto& [pid, ends] = known->second;
    if (added) {
      events.push_back({{"ph", "M"},
                        {"name", "process_name"},
                        {"pid", pid},
                        {"args", {{"name", span.track()}}}});
    }
    const size_t lane =
        std::ranges::find_if(ends, [&](uint64_t end) { return end <= span.start_micros(); }) -
        ends.begin();
    ends.resize(std::max(ends.size(), lane + 1));
    ends[lane] = span.start_micros() + span.duration_micros();
    // No two processes may have a thread of the same number.
    constexpr size_t kThreadsInATrack = 100'000;
    events.push_back({{"ph", "X"},
                      {"name", span.name()},
                      {"pid", pid},
                      {"tid", pid * kThreadsInATrack + lane},
                      {"ts", span.start_micros()},
                      {"dur", span.duration_micros()},
                      {"args", {{"detail", span.detail()}}}});
  }
  return events;
}

}  // namespace

absl::Status Trace(const client::Connection& connection, const std::string& output) {
  KCD_ASSIGN_OR_RETURN(const auto channel, connection.Running(/*prefer_own=*/false));
  KCD_ASSIGN_OR_RETURN(const v1::GetTraceResponse trace, channel->GetTrace());
  const Json file = {{"traceEvents", Events({trace.spans().begin(), trace.spans().end()})}};
  const std::string text = file.dump(-1, ' ', /*ensure_ascii=*/true) + "\n";
  if (output.empty()) {
    fmt::print("{}", text);
    return absl::OkStatus();
  }
  KCD_RETURN_IF_ERROR(WriteFileAtomically(output, text));
  fmt::print(stderr, "wrote {} spans; open the file at https://ui.perfetto.dev\n",
             trace.spans_size());
  return absl::OkStatus();
}

}  // namespace kcd::cli
