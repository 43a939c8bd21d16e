// What a GPU kernel that is built for the CPU sees of its launch. It includes nothing, as device
// code does not.

#pragma once

namespace kcd::test {

struct Dim3 {
  unsigned x = 0;
  unsigned y = 0;
};

struct Machine {
  Dim3 thread;
  Dim3 block;
  Dim3 grid;
  // Waits for the block's other threads.
  void (*synchronise)() = nullptr;
  // Gives what that lane of the warp passed.
  unsigned long long (*shuffle)(unsigned long long bits, int lane) = nullptr;
};

// The dynamic shared memory that every such kernel has.
inline constexpr unsigned kDynamicSharedBytes = 80 << 10;

using Entry = void (*)(Machine* machine, const void* params);

}  // namespace kcd::test
