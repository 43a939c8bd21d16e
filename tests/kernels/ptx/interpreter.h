// Runs the threads of a PTX kernel on the CPU, where global addresses are the CPU's own.

#pragma once

#include <span>
#include <string>

#include "tests/kernels/machine.h"
#include "tests/kernels/ptx/program.h"

namespace kcd::test::ptx {

// Runs the thread that `machine` is at. An access that is misaligned, or past the end of `shared`,
// throws std::runtime_error. A register that was never written holds rubbish.
void RunThread(const Program& program, const std::string& kernel, const void* parameter,
               std::span<char> shared, Machine& machine);

}  // namespace kcd::test::ptx
