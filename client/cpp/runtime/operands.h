// Matches what a caller passes, by name, to a plan's operands.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "base/status.h"
#include "client/cpp/runtime/layout.h"
#include "kcd/v1/plan.pb.h"
#include "proto/support/dtype.h"

namespace kcd::client {

inline constexpr uint32_t kMaxRank = 8;

using Number = std::variant<int64_t, double>;

// These borrow all that they point to.
struct TensorArgument {
  std::string_view name;
  std::string_view dtype;
  uint64_t address = 0;
  std::span<const int64_t> sizes;
  // Empty means contiguous.
  std::span<const int64_t> strides;
};

struct ScalarArgument {
  std::string_view name;
  Number value;
};

// What can change from one launch of a bound plan to the next: a tensor's address, an integer or
// bool scalar as an int64, or a float scalar as a double. A launch takes one for each of the
// plan's tensors and then one for each of its scalars.
using Word = uint64_t;

struct Operands {
  // In the plan's order. Nothing for an output that the caller did not pass, whose word is 0.
  std::vector<std::optional<Layout>> layouts;
  std::vector<Word> words;
};

inline bool IsWritten(const v1::TensorOperand& tensor) {
  return tensor.access() != v1::TensorOperand::ACCESS_READ;
}

inline bool IsAllocatable(const v1::TensorOperand& tensor) {
  return tensor.access() == v1::TensorOperand::ACCESS_WRITE;
}

// Refuses a layout that has no extent.
absl::Status CheckLayout(std::string_view name, const Layout& layout);

// Refuses a number that the scalar's dtype would change, other than by rounding a float.
absl::StatusOr<Word> ScalarWord(const v1::ScalarOperand& scalar, Number value);

absl::StatusOr<Operands> MatchOperands(const v1::LaunchPlan& plan,
                                       std::span<const TensorArgument> tensors,
                                       std::span<const ScalarArgument> scalars);

// "[4, 16]".
std::string FormatSizes(std::span<const int64_t> sizes);

}  // namespace kcd::client
