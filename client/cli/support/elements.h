// Arrays in host memory: moving, converting, making up and summing up their elements.

#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "client/cpp/runtime/layout.h"
#include "proto/support/dtype.h"

namespace kcd::cli {

// Little-endian and contiguous, with the last dimension innermost.
struct Array {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> sizes;
  std::string bytes;
};

// Between contiguous elements and the memory that a layout spans.
std::string Gather(std::string_view memory, const client::Layout& layout);
std::string Scatter(std::string_view elements, const client::Layout& layout);

// Rounds to a float dtype as PyTorch does. Refuses a value that any other dtype cannot hold.
absl::StatusOr<Array> Convert(Array array, DType dtype);

// Floats are standard normal. Integers are from 1 to 7, to suit an index or a divisor.
std::string RandomElements(DType dtype, size_t count, std::mt19937_64& random);

// Such as "min -3.5, max 4.25, mean 0.002".
std::string Summary(const Array& array);

}  // namespace kcd::cli
