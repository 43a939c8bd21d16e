// Tells whether two runs of a kernel differ by more than rounding. It does so with a reduction on
// their own device, since copying large outputs to the host would take longer than timing them.
//
// Integers, NaNs and infinities must be equal. A float may differ by 4 units times the output's
// largest value, and all of them together by 2 units in the Euclidean norm. A unit is the dtype's
// epsilon, but 2^-17 for float32 and 2^-44 for float64. In attention it is at least that of
// `query`.

#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>

#include "client/cpp/runtime/kernel.h"
#include "client/cpp/tuning/benchmark_stream.h"

namespace kcd::client {

class Comparer {
 public:
  // For the outputs of `kernel`, which must outlive it.
  static absl::StatusOr<Comparer> Compile(const Binding& kernel, const Compiler& compiler,
                                          const Hooks& hooks);

  // How the outputs at `found` differ from those at `expected`, or "" if they agree. All of each
  // output's extent is compared, so what lies between its elements must have been equal.
  absl::StatusOr<std::string> Difference(std::span<const Word> found,
                                         std::span<const Word> expected, BenchmarkStream& bench,
                                         const Hooks& hooks);

 private:
  explicit Comparer(const Binding& kernel) : kernel_(&kernel) {}

  const Binding* kernel_;
  std::map<DType, std::unique_ptr<Kernel>> reductions_;
  uint64_t measures_ = 0;
};

}  // namespace kcd::client
