#include "daemon/pool/process_usage.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "base/file.h"

namespace kcd {

ProcessUsage UsageOfProcess(int pid) {
  const auto read = [pid](std::string_view name) {
    return ReadFile(fmt::format("/proc/{}/{}", pid, name), 4096).value_or("");
  };
  uint64_t mapped = 0, resident = 0, shared = 0;
  std::istringstream(read("statm")) >> mapped >> resident >> shared;
  int64_t running = 0, starved = 0;
  std::istringstream(read("schedstat")) >> running >> starved;
  // The state follows the program's name, which may hold any character.
  char state = 0;
  const std::string stat = read("stat");
  std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state;
  return {.private_bytes = (resident - std::min(resident, shared)) * sysconf(_SC_PAGESIZE),
          .stopped = state == 'T' || state == 't',
          .starved = std::chrono::nanoseconds(starved)};
}

ProcessUsage UsageOfGroup(int leader) {
  ProcessUsage group = UsageOfProcess(leader);
  // Programs that wait side by side have lost that time only once.
  std::chrono::nanoseconds most_starved{};
  std::error_code error;
  for (std::filesystem::directory_iterator it("/proc", error); !error && it != end(it);
       it.increment(error)) {
    const auto pid = static_cast<int>(std::strtol(it->path().filename().c_str(), nullptr, 10));
    if (pid <= 0 || pid == leader || getpgid(pid) != leader) continue;
    const ProcessUsage member = UsageOfProcess(pid);
    group.private_bytes += member.private_bytes;
    group.stopped |= member.stopped;
    most_starved = std::max(most_starved, member.starved);
  }
  group.starved += most_starved;
  return group;
}

}  // namespace kcd
