// Where a tensor's elements lie, and whether two of them can be the same memory.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace kcd::client {

// Sizes and strides count elements, and none is negative.
struct Layout {
  int element_bytes = 1;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  bool operator==(const Layout&) const = default;
};

// The last dimension is the innermost. A stride that would pass an int64 saturates.
std::vector<int64_t> ContiguousStrides(std::span<const int64_t> sizes);

// From the first byte to just past the last: 0 for an empty tensor, and nothing for one that no
// address space could hold. The functions below take only layouts that have an extent.
std::optional<int64_t> ExtentBytes(const Layout& layout);

// Whether each coordinate has the same offset in both.
bool SameElements(const Layout& a, const Layout& b);

// These two are exact, so that halves of one buffer, or its odd and even elements, are seen to be
// apart. The general problem is NP-hard, and after a bounded search the answer is true.
bool MayOverlapItself(const Layout& layout);
bool MayOverlap(uint64_t a_address, const Layout& a, uint64_t b_address, const Layout& b);

}  // namespace kcd::client
