// `top`: the daemon's jobs, as they happen.

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>

#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/support/output.h"

namespace kcd::cli {
namespace {

constexpr std::chrono::milliseconds kPeriod{500};

// Rates are since `before`.
std::vector<std::string> Picture(const v1::GetStatusResponse& now,
                                 const v1::GetStatusResponse& before) {
  const auto rate = [&](uint64_t (v1::GetStatusResponse::*count)() const) {
    return fmt::format("{} ({:.1f}/s)", (now.*count)(),
                       static_cast<double>((now.*count)() - (before.*count)()) /
                           (now.uptime_seconds() - before.uptime_seconds()));
  };
  std::vector<std::string> lines = {
      fmt::format("kcd {}, pid {}, up {}", now.kcd_version(), now.pid(),
                  FormatSeconds(now.uptime_seconds())),
      fmt::format("requests {}, compiles {}, {} queued", rate(&v1::GetStatusResponse::requests),
                  rate(&v1::GetStatusResponse::compiles), now.queued()),
      fmt::format("{} of {} workers busy, {} lost; {} in memory, {} on disk",
                  std::ranges::count(now.workers(), "busy", &v1::WorkerStatus::state),
                  now.workers_size(), now.workers_lost(), FormatBytes(now.memory_cache().bytes()),
                  FormatBytes(now.disk_cache().bytes()))};
  if (!now.prefetch().finished()) {
    lines.push_back(
        fmt::format("prefetched {} of {}", now.prefetch().done(), now.prefetch().total()));
  }
  constexpr std::string_view kRow = "{:<9} {:>7} {:>7} {:>7} {:<10} {:<8} {:<8} {}";
  lines.emplace_back();
  lines.push_back(fmt::format(kRow, "PHASE", "FOR", "WORKER", "CALLERS", "PRIORITY", "TARGET",
                              "KEY", "MODULE"));
  for (const v1::JobStatus& job : now.jobs()) {
    lines.push_back(fmt::format(kRow, job.phase(), FormatSeconds(job.phase_seconds()),
                                job.worker_pid() ? std::to_string(job.worker_pid()) : "-",
                                job.callers(), job.background() ? "background" : "live",
                                job.target(), job.key().substr(0, 8), job.module()));
  }
  return lines;
}

// Over the last picture, and within the window. It sets no mode, so Ctrl-C leaves none behind.
void Draw(const std::vector<std::string>& lines) {
  winsize window{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) != 0 || window.ws_row < 2 || window.ws_col < 2) {
    window = {.ws_row = 24, .ws_col = 80};
  }
  std::string screen = "\x1b[H";
  for (size_t row = 0; row < std::min<size_t>(lines.size(), window.ws_row - 1); ++row) {
    screen += Printable(lines[row].substr(0, window.ws_col - 1)) + "\x1b[K\n";
  }
  fmt::print("{}\x1b[J", screen);
  std::fflush(stdout);
}

}  // namespace

absl::Status Top(const client::Connection& connection, const TopOptions& options) {
  KCD_ASSIGN_OR_RETURN(const auto channel, connection.Running(/*prefer_own=*/false));
  v1::GetStatusResponse before;
  while (true) {
    KCD_ASSIGN_OR_RETURN(v1::GetStatusResponse now, channel->GetStatus({}));
    if (now.pid() != before.pid() || now.uptime_seconds() < before.uptime_seconds()) before.Clear();
    const std::vector<std::string> lines = Picture(now, before);
    if (options.once || isatty(STDOUT_FILENO) != 1) {
      for (const std::string& line : lines) fmt::print("{}\n", Printable(line));
      return absl::OkStatus();
    }
    Draw(lines);
    before = std::move(now);
    std::this_thread::sleep_for(kPeriod);
  }
}

}  // namespace kcd::cli
