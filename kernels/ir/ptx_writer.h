// Writes the instructions of one PTX kernel, and names its registers.

#pragma once

#include <fmt/format.h>

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "proto/support/dtype.h"

namespace kcd::ir {

// A register or a constant, which holds its dtype as kernels/device/routine.cuh says.
struct Operand {
  std::string text;
  DType dtype = DType::kInt32;
  // For an integer or a bool, if it is known.
  std::optional<int64_t> constant;
};

// The type of a dtype's registers, such as "b32" or "pred".
std::string_view RegisterType(DType dtype);

// A piece of C++ that is inlined (kernels/plan/assembly.h).
struct Routine {
  // An expression inside namespace kcd, in which the arguments are a0, a1 and so on.
  std::string expression;
  std::set<std::string> includes;
  // Only one that has no effect may be left out where an equal one came before.
  bool is_pure = true;
};

struct RoutineArgument {
  Operand operand;
  // If set, the operand is the address of such elements: 64 bits for global memory, 32 for shared.
  std::optional<DType> points_to;
};

// A map whose newer entries can be forgotten.
template <class Key>
class Names {
 public:
  const Operand* Find(const Key& key) const {
    const auto found = names_.find(key);
    return found == names_.end() ? nullptr : &found->second;
  }
  // The key must be new.
  const Operand& Add(const Key& key, Operand operand) {
    order_.push_back(key);
    return names_[key] = std::move(operand);
  }
  // What is added during the call is forgotten after it.
  void Scope(const std::function<void()>& write) {
    const size_t kept = order_.size();
    write();
    for (; order_.size() > kept; order_.pop_back()) names_.erase(order_.back());
  }

 private:
  std::unordered_map<Key, Operand> names_;
  std::vector<Key> order_;
};

// The sources of a module's routines, by name.
using Routines = std::map<std::string, std::string>;

class PtxWriter {
 public:
  PtxWriter(std::string symbol, Routines& routines)
      : symbol_(std::move(symbol)), routines_(routines) {}

  static Operand Int(int64_t value, DType dtype = DType::kInt32);
  static Operand Float(double value, DType dtype);
  Operand NewRegister(DType dtype);
  // The name of the kernel's one parameter.
  std::string Parameter() const { return symbol_ + "_param_0"; }

  template <class... Args>
  void Line(fmt::format_string<Args...> format, Args&&... args) {
    body_ += "  " + fmt::format(format, std::forward<Args>(args)...) + ";\n";
  }
  // For a register that changes. Read gives an operand that keeps its present value.
  void Assign(const Operand& to, const Operand& from);
  Operand Read(const Operand& from);
  // Says that an instruction other than Assign's has changed it.
  void NoteChange(const Operand& changed) { ++changes_[changed.text]; }
  // The result of an instruction that has no effect, and whose operands never change where the
  // result is in scope. An equal one that is in scope is used again.
  Operand Pure(DType dtype, std::string_view opcode, std::string_view operands);
  // `result` is the dtype of the expression, unless that is void.
  Operand Inline(const Routine& routine, std::optional<DType> result,
                 std::span<const RoutineArgument> args);

  // Each calls the functions at once, to write blocks.
  using Block = std::function<void()>;
  void If(const Operand& condition, const Block& then, const Block& otherwise = {});
  // While `counter` is below `end`, runs `body` and adds `step` to it.
  void Loop(const Operand& counter, const Operand& end, const Operand& step, const Block& body);

  // The kernel's definition. `directives` stand before its body.
  std::string Finish(uint32_t parameter_bytes, std::string_view directives) const;

 private:
  std::string NewLabel() { return fmt::format("$L{}", labels_++); }
  // Names the value that a register has here.
  std::string Version(const Operand& changing);
  const std::string& Define(const Routine& routine, std::optional<DType> result,
                            std::span<const RoutineArgument> args);

  std::string symbol_;
  Routines& routines_;
  // By the statements of their routines.
  std::map<std::string, std::string> routine_names_;
  // By their type.
  std::map<std::string_view, int> registers_;
  int labels_ = 0;
  // By register, and for all of them at once.
  std::unordered_map<std::string, int> changes_;
  int loops_ = 0;
  // By the instruction that gave them, or by a Version.
  Names<std::string> values_;
  std::string body_;
};

}  // namespace kcd::ir

template <>
struct fmt::formatter<kcd::ir::Operand> : fmt::formatter<std::string_view> {
  auto format(const kcd::ir::Operand& operand, auto& context) const {  // NOLINT
    return formatter<std::string_view>::format(operand.text, context);
  }
};
