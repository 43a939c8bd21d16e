// The threads that host kernels run on.

#pragma once

#include <cstdint>
#include <functional>

namespace kcd::client {

// Calls `work` with each number below `count`, on the caller's thread and others, and waits. Any
// thread may call it, and so may a forked process.
//
// In a process that has loaded GNU OpenMP, as PyTorch does, the others are that library's threads,
// and as many as it would use: they spin for a while after their own work, and would fight any
// others for the CPUs. Otherwise they are kcd's own, as many as OMP_NUM_THREADS says or the process
// may use.
void ForEachInParallel(uint32_t count, const std::function<void(uint32_t)>& work);

}  // namespace kcd::client
