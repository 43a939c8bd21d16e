#include "proto/support/values.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/text.h"

namespace kcd {

using v1::Value;

std::optional<int> ArgumentCount(Value::Op op) {
  switch (op) {
    case Value::OP_CONSTANT:
    case Value::OP_SIZE:
    case Value::OP_STRIDE:
    case Value::OP_SCALAR:
    case Value::OP_SM_COUNT:
      return 0;
    case Value::OP_BIT_WIDTH:
    case Value::OP_POWER_OF_TWO:
      return 1;
    case Value::OP_ADD:
    case Value::OP_SUBTRACT:
    case Value::OP_MULTIPLY:
    case Value::OP_DIVIDE:
    case Value::OP_MODULO:
    case Value::OP_MIN:
    case Value::OP_MAX:
    case Value::OP_EQUAL:
    case Value::OP_LESS:
      return 2;
    case Value::OP_SELECT:
      return 3;
    default:
      return std::nullopt;
  }
}

std::optional<int64_t> ApplyOp(Value::Op op, int64_t a, int64_t b, int64_t c) {
  int64_t result = 0;
  const auto unless = [&](bool overflowed) {
    return overflowed ? std::nullopt : std::optional(result);
  };
  switch (op) {
    case Value::OP_ADD:
      return unless(__builtin_add_overflow(a, b, &result));
    case Value::OP_SUBTRACT:
      return unless(__builtin_sub_overflow(a, b, &result));
    case Value::OP_MULTIPLY:
      return unless(__builtin_mul_overflow(a, b, &result));
    case Value::OP_DIVIDE:
      if (b == 0) return 0;
      if (b == -1) return unless(__builtin_sub_overflow(int64_t{0}, a, &result));
      return a / b - (a % b != 0 && (a < 0) != (b < 0));
    case Value::OP_MODULO:
      if (b == 0 || b == -1) return 0;
      return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
    case Value::OP_MIN:
      return std::min(a, b);
    case Value::OP_MAX:
      return std::max(a, b);
    case Value::OP_EQUAL:
      return a == b;
    case Value::OP_LESS:
      return a < b;
    case Value::OP_SELECT:
      return a != 0 ? b : c;
    case Value::OP_BIT_WIDTH:
      return a <= 0 ? 0 : static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(a)));
    case Value::OP_POWER_OF_TWO:
      if (a >= 63) return std::nullopt;
      return a < 0 ? 0 : int64_t{1} << a;
    default:
      return std::nullopt;
  }
}

std::string FormatGuardMessage(std::string_view message, std::span<const int64_t> args) {
  std::string text;
  for (const int64_t arg : args) {
    const size_t hole = message.find("{}");
    if (hole == std::string_view::npos) break;
    text.append(message.substr(0, hole)).append(std::to_string(arg));
    message.remove_prefix(hole + 2);
  }
  return text.append(message);
}

// Every binding runs this loop. Passing optionals round it would double its time.
PlanValues::PlanValues(const v1::LaunchPlan& plan, Reader read) : plan_(plan) {
  numbers_.reserve(plan.values_size());
  for (const Value& value : plan.values()) {
    bool known = true;
    const auto take = [&](const std::optional<int64_t>& number) {
      known &= number.has_value();
      return number.value_or(0);
    };
    const auto arg = [&](int i) -> int64_t {
      if (i >= value.args_size()) return 0;
      known &= Knows(value.args(i));
      return known ? numbers_[value.args(i)] : 0;
    };
    int64_t number = 0;
    switch (value.op()) {
      case Value::OP_CONSTANT:
        number = value.constant();
        break;
      case Value::OP_SIZE:
      case Value::OP_STRIDE: {
        const std::optional<int64_t> given = read(value);
        number = given ? *given : take(Allocated(value));
        break;
      }
      case Value::OP_SCALAR:
      case Value::OP_SM_COUNT:
        number = take(read(value));
        break;
      case Value::OP_SELECT:
        // Plans spell `and` and `or` thus, and the side that is known often decides.
        number = arg(arg(0) != 0 ? 1 : 2);
        break;
      default:
        number = take(ApplyOp(value.op(), arg(0), arg(1), 0));
    }
    if (!known) unknown_.push_back(static_cast<uint32_t>(numbers_.size()));
    numbers_.push_back(known ? number : 0);
  }
}

bool PlanValues::IsUnknown(uint32_t index) const {
  return std::ranges::binary_search(unknown_, index);
}

const v1::Guard* PlanValues::FailedGuard() const {
  for (const v1::Guard& guard : plan_.guards()) {
    if (Knows(guard.condition()) && numbers_[guard.condition()] == 0) return &guard;
  }
  return nullptr;
}

std::string PlanValues::Explain(const v1::Guard& guard) const {
  std::vector<int64_t> args;
  for (const uint32_t index : guard.message_args()) args.push_back(Find(index).value_or(0));
  return Printable(FormatGuardMessage(guard.message(), args));
}

std::optional<int64_t> PlanValues::Allocated(const Value& value) const {
  if (std::cmp_greater_equal(value.operand(), plan_.tensors_size())) return std::nullopt;
  const v1::TensorOperand& output = plan_.tensors(static_cast<int>(value.operand()));
  const auto& indices = value.op() == Value::OP_SIZE ? output.sizes() : output.strides();
  if (std::cmp_greater_equal(value.dim(), indices.size())) return std::nullopt;
  return Find(indices[static_cast<int>(value.dim())]);
}

}  // namespace kcd
