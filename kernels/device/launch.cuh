// Lets a launch start while the one before it ends (Launch.may_start_early in plan.proto).

#pragma once

namespace kcd {

// Lets the next launch start, if it was made with `may_start_early`.
inline void StartNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the launch before this one has ended and its writes are visible.
inline void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For the start of a kernel that may come before or after any other. It waits first, so that at
// most one launch holds multiprocessors ahead of its turn.
inline void OverlapLaunches() {
  AwaitPreviousKernel();
  StartNextKernel();
}

}  // namespace kcd
