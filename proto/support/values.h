// The arithmetic of a launch plan's values and guards, which planners, launchers and bundles share.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kcd/v1/plan.pb.h"

namespace kcd {

// The newest launch plan version that this build can make and run.
inline constexpr uint32_t kPlanVersion = 1;

// How many `args` an operation takes: 0 for one that reads an operand or a constant, and nothing
// for one that this build does not know.
std::optional<int> ArgumentCount(v1::Value::Op op);

// The result of an operation that takes arguments, or nothing if it does not fit an int64.
std::optional<int64_t> ApplyOp(v1::Value::Op op, int64_t a, int64_t b, int64_t c);

// A guard's message with each "{}" replaced by the next of `args`.
std::string FormatGuardMessage(std::string_view message, std::span<const int64_t> args);

// A plan's values, as far as what is known of a launch decides them. The plan need not have been
// checked, and must outlive this.
class PlanValues {
 public:
  // Gives the number that an OP_SIZE, OP_STRIDE, OP_SCALAR or OP_SM_COUNT reads, if it is known.
  // An output that it does not know has the sizes and strides that the plan would allocate.
  using Reader = absl::FunctionRef<std::optional<int64_t>(const v1::Value&)>;
  PlanValues(const v1::LaunchPlan& plan, Reader read);

  // Nothing for a value that is malformed, passes 64 bits, or depends on one that is not known.
  std::optional<int64_t> Find(uint32_t index) const {
    return Knows(index) ? std::optional(numbers_[index]) : std::nullopt;
  }
  bool AllKnown() const { return unknown_.empty(); }
  // The index is one of the plan's. A value that is not known counts as 0.
  int64_t operator[](uint32_t index) const { return numbers_[index]; }

  // The first guard that is known to fail, or null.
  const v1::Guard* FailedGuard() const;
  // Its message, filled in and fit to print.
  std::string Explain(const v1::Guard& guard) const;

 private:
  bool Knows(uint32_t index) const {
    return index < numbers_.size() && (AllKnown() || !IsUnknown(index));
  }
  bool IsUnknown(uint32_t index) const;
  std::optional<int64_t> Allocated(const v1::Value& value) const;

  const v1::LaunchPlan& plan_;
  std::vector<int64_t> numbers_;
  // Indices, in order. A launch that can go ahead has none, and so never searches them.
  std::vector<uint32_t> unknown_;
};

}  // namespace kcd
