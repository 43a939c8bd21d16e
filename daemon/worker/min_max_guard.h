// Guards against faults of ptxas in merging integer minima and maxima, for sm_90 and the sm_100
// family. They give wrong numbers without a message:
//
// - In `max(max(a, -b), c)` the negation is lost, from CUDA 12.6 to 13.3.
// - `max(min(a, b), 0) == b` becomes the same code as `... == a`, in those versions too.
// - NVIDIA reports wrong code for chains of `max(min(a, b), 0)` on 16-bit integers.
//
// Both compilers form these patterns from other code, so no way of writing source avoids them.
// The guard looks for their instructions in the binary instead, where they are rare.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kcd::worker {

// Whether a cubin for `target` has an instruction that one of those faults gives. It may still be
// right.
bool HasMergedMinMax(std::string_view cubin, std::string_view target);

enum class Fenced : uint8_t {
  kMinMax,
  // ptxas makes minima and maxima of some selections. Fences on all of them cost more time.
  kSelectionsToo,
};

// The same PTX, with each such integer result passed through an instruction that changes nothing,
// and that ptxas does not see through.
std::string WithFences(std::string_view ptx, Fenced fenced);

}  // namespace kcd::worker
