#include "kernels/plan/sym_int.h"

#include <algorithm>
#include <array>
#include <bit>

#include "proto/support/values.h"

namespace kcd {
namespace {

using Value = v1::Value;

// The operation's result, if that is known without adding a value to the program.
std::optional<SymInt> Simplify(Value::Op op, SymInt a, SymInt b, SymInt c) {
  switch (op) {
    case Value::OP_ADD:
      if (a.Is(0)) return b;
      [[fallthrough]];
    case Value::OP_SUBTRACT:
      if (b.Is(0)) return a;
      break;
    case Value::OP_MULTIPLY:
      if (a.Is(0) || b.Is(1)) return a;
      if (b.Is(0) || a.Is(1)) return b;
      break;
    case Value::OP_DIVIDE:
      if (a.Is(0) || b.Is(1)) return a;
      break;
    case Value::OP_MODULO:
      if (a.Is(0) || b.Is(1)) return 0;
      break;
    case Value::OP_MIN:
    case Value::OP_MAX:
      if (a.Is(b)) return a;
      break;
    case Value::OP_EQUAL:
      if (a.Is(b)) return 1;
      break;
    case Value::OP_LESS:
      if (a.Is(b)) return 0;
      break;
    case Value::OP_SELECT:
      if (a.IsConstant()) return a.example() != 0 ? b : c;
      if (b.Is(c)) return b;
      break;
    default:
      break;
  }
  return std::nullopt;
}

}  // namespace

SymInt SymInt::Apply(Value::Op op, SymInt a, SymInt b, SymInt c) {
  if (const std::optional<SymInt> simple = Simplify(op, a, b, c)) return *simple;
  const std::optional<int64_t> example = ApplyOp(op, a.example_, b.example_, c.example_);
  ValueProgram* program = a.program_ ? a.program_ : b.program_ ? b.program_ : c.program_;
  if (program == nullptr) return example.value();
  program->overflowed_ |= !example;
  if (op == Value::OP_MODULO && b.IsConstant() && std::has_single_bit<uint64_t>(b.example_) &&
      program->zero_bits_[a.index_] >= std::countr_zero<uint64_t>(b.example_)) {
    return 0;
  }

  Value value;
  value.set_op(op);
  const std::array args{a, b, c};
  std::array<uint32_t, 3> indices{};
  for (int i = 0; i < ArgumentCount(op); ++i) {
    indices[i] = program->Index(args[i]);
    value.add_args(indices[i]);
  }
  return {program, program->Intern({op, 0, indices[0], indices[1], indices[2]}, value),
          example.value_or(0)};
}

int64_t SymInt::Specialise() const {
  static_cast<void>(static_cast<bool>(*this == example_));
  return example_;
}

SymBool SymBool::Of(SymInt zero_or_one) {
  SymBool result(false);
  result.value_ = zero_or_one;
  return result;
}

SymBool::operator bool() const {
  if (ValueProgram* program = value_.program_) {
    const SymBool holds = example() ? *this : !*this;
    int budget = 24;
    program->Guard(holds, v1::Guard::KIND_RESPECIALISE,
                   program->Describe(holds.value_.index_, budget, false));
  }
  return example();
}

bool SymBool::Decide(const std::string& meaning) const {
  if (ValueProgram* program = value_.program_) {
    program->Guard(example() ? *this : !*this, v1::Guard::KIND_RESPECIALISE,
                   example() ? meaning : "it is not so that " + meaning);
  }
  return example();
}

SymInt operator+(SymInt a, SymInt b) { return SymInt::Apply(Value::OP_ADD, a, b); }
SymInt operator-(SymInt a, SymInt b) { return SymInt::Apply(Value::OP_SUBTRACT, a, b); }
SymInt operator*(SymInt a, SymInt b) { return SymInt::Apply(Value::OP_MULTIPLY, a, b); }
SymInt operator/(SymInt a, SymInt b) { return SymInt::Apply(Value::OP_DIVIDE, a, b); }
SymInt operator%(SymInt a, SymInt b) { return SymInt::Apply(Value::OP_MODULO, a, b); }
SymInt CeilDiv(SymInt a, SymInt b) { return (a + (b - 1)) / b; }
SymInt Min(SymInt a, SymInt b) { return SymInt::Apply(Value::OP_MIN, a, b); }
SymInt Max(SymInt a, SymInt b) { return SymInt::Apply(Value::OP_MAX, a, b); }
SymInt BitWidth(SymInt a) { return SymInt::Apply(Value::OP_BIT_WIDTH, a); }
SymInt PowerOfTwo(SymInt exponent) { return SymInt::Apply(Value::OP_POWER_OF_TWO, exponent); }

SymInt Select(SymBool condition, SymInt if_true, SymInt if_false) {
  return SymInt::Apply(Value::OP_SELECT, condition.AsInt(), if_true, if_false);
}

SymInt Product(std::span<const SymInt> factors) {
  SymInt product = 1;
  for (const SymInt factor : factors) product = product * factor;
  return product;
}

std::vector<int64_t> Examples(std::span<const SymInt> values) {
  std::vector<int64_t> examples;
  for (const SymInt value : values) examples.push_back(value.example());
  return examples;
}

SymBool operator==(SymInt a, SymInt b) { return SymBool::Of(SymInt::Apply(Value::OP_EQUAL, a, b)); }
SymBool operator!=(SymInt a, SymInt b) { return !(a == b); }
SymBool operator<(SymInt a, SymInt b) { return SymBool::Of(SymInt::Apply(Value::OP_LESS, a, b)); }
SymBool operator<=(SymInt a, SymInt b) { return !(b < a); }
SymBool operator>(SymInt a, SymInt b) { return b < a; }
SymBool operator>=(SymInt a, SymInt b) { return !(a < b); }
SymBool operator!(SymBool a) { return SymBool::Of(Select(a, 0, 1)); }

SymBool operator&&(SymBool a, SymBool b) {
  return b.AsInt().Is(1) ? a : SymBool::Of(Select(a, b.AsInt(), 0));
}

SymBool operator||(SymBool a, SymBool b) {
  return b.AsInt().Is(0) ? a : SymBool::Of(Select(a, 1, b.AsInt()));
}

SymInt ValueProgram::Leaf(Value::Op op, uint32_t operand, uint32_t dim, int64_t example) {
  Value value;
  value.set_op(op);
  value.set_operand(operand);
  value.set_dim(dim);
  return {this, Intern({op, 0, operand, dim, 0}, value), example};
}

uint32_t ValueProgram::Index(SymInt value) {
  if (!value.IsConstant()) return value.index_;
  Value constant;
  constant.set_op(Value::OP_CONSTANT);
  constant.set_constant(value.example_);
  return Intern({Value::OP_CONSTANT, value.example_, 0, 0, 0}, constant);
}

void ValueProgram::Guard(SymBool condition, v1::Guard::Kind kind, const std::string& message,
                         std::span<const SymInt> args) {
  if (condition.AsInt().Is(1)) return;
  const uint32_t index = Index(condition.AsInt());
  if (!guarded_.insert(index).second) return;
  v1::Guard& guard = *plan_.add_guards();
  guard.set_condition(index);
  guard.set_kind(kind);
  guard.set_message(message);
  for (const SymInt arg : args) guard.add_message_args(Index(arg));
}

bool ValueProgram::guards_device() const {
  std::vector<bool> reads;
  const auto is_read = [&](uint32_t index) -> bool { return reads[index]; };
  for (const Value& value : plan_.values()) {
    reads.push_back(value.op() == Value::OP_SM_COUNT || std::ranges::any_of(value.args(), is_read));
  }
  return std::ranges::any_of(guarded_, is_read);
}

uint32_t ValueProgram::Intern(const Key& key, const Value& value) {
  const auto [entry, added] = known_.try_emplace(key, plan_.values_size());
  if (added) {
    *plan_.add_values() = value;
    zero_bits_.push_back(ZeroBits(value));
  }
  return entry->second;
}

int ValueProgram::ZeroBits(const Value& value) const {
  const auto of = [&](int arg) { return zero_bits_[value.args(arg)]; };
  switch (value.op()) {
    case Value::OP_CONSTANT:
      return std::countr_zero<uint64_t>(value.constant());
    case Value::OP_MULTIPLY:
      return std::min(of(0) + of(1), 64);
    case Value::OP_ADD:
    case Value::OP_SUBTRACT:
    case Value::OP_MIN:
    case Value::OP_MAX:
      return std::min(of(0), of(1));
    case Value::OP_SELECT:
      return std::min(of(1), of(2));
    default:
      return 0;
  }
}

std::string ValueProgram::Describe(uint32_t index, int& budget, bool nested) const {
  const Value& value = plan_.values(static_cast<int>(index));
  const int operand = static_cast<int>(value.operand());
  switch (value.op()) {
    case Value::OP_CONSTANT:
      return std::to_string(value.constant());
    case Value::OP_SIZE:
      return fmt::format("{}.size({})", plan_.tensors(operand).name(), value.dim());
    case Value::OP_STRIDE:
      return fmt::format("{}.stride({})", plan_.tensors(operand).name(), value.dim());
    case Value::OP_SCALAR:
      return plan_.scalars(operand).name();
    case Value::OP_SM_COUNT:
      return "sm_count";
    default:
      break;
  }
  if (--budget < 0) return "...";
  std::array<std::string, 3> args;
  for (int i = 0; i < value.args_size(); ++i) args[i] = Describe(value.args(i), budget, true);
  const std::string text = [&] {
    const auto& [a, b, c] = args;
    if (value.op() == Value::OP_SELECT) {
      if (b == "0" && c == "1") return "not " + a;
      if (b == "1") return fmt::format("{} or {}", a, c);
      if (c == "0") return fmt::format("{} and {}", a, b);
      return fmt::format("{} if {} else {}", b, a, c);
    }
    static const std::map<Value::Op, std::string_view> kForms = {
        {Value::OP_ADD, "{} + {}"},          {Value::OP_SUBTRACT, "{} - {}"},
        {Value::OP_MULTIPLY, "{} * {}"},     {Value::OP_DIVIDE, "{} // {}"},
        {Value::OP_MODULO, "{} % {}"},       {Value::OP_MIN, "min({}, {})"},
        {Value::OP_MAX, "max({}, {})"},      {Value::OP_EQUAL, "{} == {}"},
        {Value::OP_LESS, "{} < {}"},         {Value::OP_BIT_WIDTH, "bit_width({})"},
        {Value::OP_POWER_OF_TWO, "2 ** {}"},
    };
    return fmt::format(fmt::runtime(kForms.at(value.op())), a, b);
  }();
  return nested ? fmt::format("({})", text) : text;
}

}  // namespace kcd
