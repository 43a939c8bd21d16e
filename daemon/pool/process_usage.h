// What /proc says of a worker. A process that has gone uses nothing.

#pragma once

#include <chrono>
#include <cstdint>

namespace kcd {

struct ProcessUsage {
  // Resident memory that it shares with no other process.
  uint64_t private_bytes = 0;
  // By a signal or a debugger.
  bool stopped = false;
  // For how long, since its start, it was ready to run and had no CPU.
  std::chrono::nanoseconds starved{};
};

ProcessUsage UsageOfProcess(int pid);

// Of a process and the programs that it has started in its group. This looks at every process.
ProcessUsage UsageOfGroup(int leader);

}  // namespace kcd
