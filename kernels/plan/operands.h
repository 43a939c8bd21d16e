// A request's tensors and scalars, checked, with their defaults filled in.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kcd/v1/request.pb.h"
#include "proto/support/dtype.h"

namespace kcd {

inline constexpr int kMaxRank = 8;
// Of a program. Any other request is one kernel, whose parameters have room for fewer.
inline constexpr int kMaxOperands = 1024;
inline constexpr int kMaxOperandsOfKernel = 128;
// Far past any memory, and far enough from 2^63 that plans can scale and round such numbers.
inline constexpr int64_t kMaxElements = int64_t{1} << 52;

struct TensorSpec {
  std::string name;
  DType dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  uint32_t alignment;
};

struct ScalarSpec {
  std::string name;
  DType dtype;
  std::optional<double> value;
};

struct Operands {
  std::vector<TensorSpec> tensors;
  std::vector<ScalarSpec> scalars;
  // How many there may be, with the outputs.
  size_t limit = kMaxOperandsOfKernel;

  // Returns null if no tensor has this name.
  const TensorSpec* FindTensor(std::string_view name) const;
};

absl::StatusOr<Operands> ReadOperands(const v1::CompileKernelRequest& request);

// A shape as messages show it, such as "[4, 16, 128]".
std::string ShapeText(std::span<const int64_t> shape);

}  // namespace kcd
