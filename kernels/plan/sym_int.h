// Integers that are known only at launch.
//
// A planner computes with SymInt as it would with int64_t. Each operation appends to the plan's
// value program and also works out the result for the request's example shapes. Branching on a
// SymBool, or calling Specialise, answers for the example and records a guard, so a kernel is never
// launched on shapes for which the planner would have chosen differently.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/status.h"
#include "kcd/v1/plan.pb.h"

namespace kcd {

class ValueProgram;

// A constant, or a value of a ValueProgram that must outlive it. Cheap to copy.
class SymInt {
 public:
  SymInt(int64_t constant = 0) : example_(constant) {}

  // Records no guard, so it suits messages, and choices that are right for any shapes.
  int64_t example() const { return example_; }
  bool IsConstant() const { return program_ == nullptr; }
  // Whether the two are the same computation, and so equal at every launch.
  bool Is(SymInt other) const {
    return program_ == other.program_ && index_ == other.index_ && example_ == other.example_;
  }
  // Orders SymInts for maps. Two have equal keys exactly if one Is the other.
  std::pair<bool, int64_t> key() const { return {IsConstant(), IsConstant() ? example_ : index_}; }

  // Returns the example's value, and adds a guard that every launch has the same.
  int64_t Specialise() const;

  static SymInt Apply(v1::Value::Op op, SymInt a, SymInt b = 0, SymInt c = 0);

 private:
  friend class SymBool;
  friend class ValueProgram;
  SymInt(ValueProgram* program, uint32_t index, int64_t example)
      : program_(program), index_(index), example_(example) {}

  ValueProgram* program_ = nullptr;
  uint32_t index_ = 0;
  int64_t example_;
};

// A condition. `&&`, `||` and `!` build a larger one, and record nothing.
class SymBool {
 public:
  SymBool(bool constant) : value_(constant ? 1 : 0) {}
  // `zero_or_one` must be 0 or 1 at every launch.
  static SymBool Of(SymInt zero_or_one);

  bool example() const { return value_.example() != 0; }
  SymInt AsInt() const { return value_; }

  // Returns the example's answer, and adds a guard that every launch agrees.
  explicit operator bool() const;
  // As `operator bool`, but the guard shows `meaning` in place of its formula.
  bool Decide(const std::string& meaning) const;

 private:
  SymInt value_;
};

SymInt operator+(SymInt a, SymInt b);
SymInt operator-(SymInt a, SymInt b);
SymInt operator*(SymInt a, SymInt b);
// These two floor, and give 0 for a divisor of 0.
SymInt operator/(SymInt a, SymInt b);
SymInt operator%(SymInt a, SymInt b);
SymInt CeilDiv(SymInt a, SymInt b);
SymInt Min(SymInt a, SymInt b);
SymInt Max(SymInt a, SymInt b);
SymInt Select(SymBool condition, SymInt if_true, SymInt if_false);
// The least n with a < 2^n.
SymInt BitWidth(SymInt a);
SymInt PowerOfTwo(SymInt exponent);
SymInt Product(std::span<const SymInt> factors);
std::vector<int64_t> Examples(std::span<const SymInt> values);

SymBool operator==(SymInt a, SymInt b);
SymBool operator!=(SymInt a, SymInt b);
SymBool operator<(SymInt a, SymInt b);
SymBool operator<=(SymInt a, SymInt b);
SymBool operator>(SymInt a, SymInt b);
SymBool operator>=(SymInt a, SymInt b);
SymBool operator!(SymBool a);
SymBool operator&&(SymBool a, SymBool b);
SymBool operator||(SymBool a, SymBool b);

// Writes the `values` and `guards` of a plan, which must outlive it. Equal values are stored once.
class ValueProgram {
 public:
  explicit ValueProgram(v1::LaunchPlan& plan) : plan_(plan) {}
  ValueProgram(const ValueProgram&) = delete;
  ValueProgram& operator=(const ValueProgram&) = delete;

  // A value that reads an operand or the device.
  SymInt Leaf(v1::Value::Op op, uint32_t operand, uint32_t dim, int64_t example);
  // The index of `value` in the plan's `values`.
  uint32_t Index(SymInt value);
  // Adds a guard, unless it always holds or is there already.
  void Guard(SymBool condition, v1::Guard::Kind kind, const std::string& message,
             std::span<const SymInt> args = {});

  // Whether some value does not fit an int64 for the example.
  bool overflowed() const { return overflowed_; }
  // Whether a guard reads the device. No request could then give a plan for some other devices.
  bool guards_device() const;

 private:
  friend class SymInt;
  friend class SymBool;
  using Key = std::tuple<int, int64_t, uint32_t, uint32_t, uint32_t>;

  uint32_t Intern(const Key& key, const v1::Value& value);
  // How many of a value's low bits are zero at every launch. Its alignment then needs no guard.
  int ZeroBits(const v1::Value& value) const;
  // A value as a person would write it, such as "x.stride(1) == 1".
  std::string Describe(uint32_t index, int& budget, bool nested) const;

  v1::LaunchPlan& plan_;
  // For each value.
  std::vector<int> zero_bits_;
  std::map<Key, uint32_t> known_;
  std::set<uint32_t> guarded_;
  bool overflowed_ = false;
};

}  // namespace kcd
