#include "kernels/ir/ptx_writer.h"

#include <bit>

#include "absl/strings/ascii.h"
#include "base/sha256.h"
#include "kernels/expr/emitter.h"
#include "kernels/plan/assembly.h"

namespace kcd::ir {
namespace {

constexpr std::string_view kRoutine = R"(#include "kernels/device/routine.cuh"
{}
namespace kcd {{

extern "C" __global__ void {}() {{
{}}}

}}  // namespace kcd
)";

// The name of the function that an expression starts with, for people.
std::string FirstWord(std::string_view expression) {
  if (expression.starts_with("op::")) expression.remove_prefix(4);
  return {expression.begin(), std::ranges::find_if_not(expression, absl::ascii_isalnum)};
}

}  // namespace

std::string_view RegisterType(DType dtype) {
  if (dtype == DType::kBool) return "pred";
  return SizeOf(dtype) == 8 ? "b64" : "b32";
}

Operand PtxWriter::Int(int64_t value, DType dtype) {
  if (dtype == DType::kBool) return {value != 0 ? "%true" : "%false", dtype, value};
  return {fmt::to_string(value), dtype, value};
}

Operand PtxWriter::Float(double value, DType dtype) {
  return {dtype == DType::kFloat64
              ? fmt::format("0d{:016X}", std::bit_cast<uint64_t>(value))
              : fmt::format("0f{:08X}", std::bit_cast<uint32_t>(static_cast<float>(value))),
          dtype};
}

Operand PtxWriter::NewRegister(DType dtype) {
  const std::string_view type = RegisterType(dtype);
  return {fmt::format("%{}_{}", type, registers_[type]++), dtype};
}

void PtxWriter::Assign(const Operand& to, const Operand& from) {
  Line("mov.{} {}, {}", RegisterType(to.dtype), to, from);
  NoteChange(to);
  values_.Add(Version(to), from);
}

Operand PtxWriter::Read(const Operand& from) {
  const std::string version = Version(from);
  if (const Operand* known = values_.Find(version)) return *known;
  const Operand copy = NewRegister(from.dtype);
  Line("mov.{} {}, {}", RegisterType(from.dtype), copy, from);
  return values_.Add(version, copy);
}

std::string PtxWriter::Version(const Operand& changing) {
  return fmt::format("{} {} {}", changing, changes_[changing.text], loops_);
}

Operand PtxWriter::Pure(DType dtype, std::string_view opcode, std::string_view operands) {
  const std::string key = fmt::format("{} {}", opcode, operands);
  if (const Operand* known = values_.Find(key)) return {known->text, dtype};
  const Operand result = NewRegister(dtype);
  Line("{} {}, {}", opcode, result, operands);
  return values_.Add(key, result);
}

const std::string& PtxWriter::Define(const Routine& routine, std::optional<DType> result,
                                     std::span<const RoutineArgument> args) {
  std::string statements;
  for (size_t i = 0; i < args.size(); ++i) {
    const auto& [operand, points_to] = args[i];
    const bool shared = points_to && operand.dtype == DType::kInt32;
    statements +=
        fmt::format("  const auto a{} = routine::In{}<{}{}, {}>();\n", i, shared ? "Shared" : "",
                    expr::CType(points_to.value_or(operand.dtype)), points_to && !shared ? "*" : "",
                    i + (result ? 1 : 0));
  }
  statements +=
      result ? fmt::format("  routine::Out<{}, 0>({});\n", expr::CType(*result), routine.expression)
             : fmt::format("  {};\n", routine.expression);
  std::string& name = routine_names_[statements];
  if (name.empty()) {
    name = fmt::format("{}{}_{:.12}", kRoutinePrefix, FirstWord(routine.expression),
                       Hex(Sha256Of(statements)));
    routines_[name] = fmt::format(kRoutine, fmt::join(routine.includes, ""), name, statements);
  }
  return name;
}

Operand PtxWriter::Inline(const Routine& routine, std::optional<DType> result,
                          std::span<const RoutineArgument> args) {
  const std::string opcode = "kcd_inline " + Define(routine, result, args);
  std::vector<std::string_view> texts;
  for (const RoutineArgument& arg : args) texts.emplace_back(arg.operand.text);
  const std::string operands = fmt::to_string(fmt::join(texts, ", "));
  if (!result) {
    Line("{} {}", opcode, operands);
    return {};
  }
  if (routine.is_pure) return Pure(*result, opcode, operands);
  Operand value = NewRegister(*result);
  Line("{} {}, {}", opcode, value, operands);
  return value;
}

void PtxWriter::If(const Operand& condition, const Block& then, const Block& otherwise) {
  if (condition.constant) {
    if (const Block& taken = *condition.constant != 0 ? then : otherwise) taken();
    return;
  }
  std::string next = NewLabel();
  Line("@!{} bra {}", condition, next);
  values_.Scope(then);
  if (otherwise) {
    std::string end = NewLabel();
    Line("bra {}", end);
    body_ += std::exchange(next, std::move(end)) + ":\n";
    values_.Scope(otherwise);
  }
  body_ += next + ":\n";
}

void PtxWriter::Loop(const Operand& counter, const Operand& end, const Operand& step,
                     const Block& body) {
  const int bits = 8 * SizeOf(counter.dtype);
  const Operand goes_on = NewRegister(DType::kBool);
  const auto test = [&] { Line("setp.lt.s{} {}, {}, {}", bits, goes_on, counter, end); };
  test();
  If(goes_on, [&] {
    const std::string top = NewLabel();
    body_ += top + ":\n";
    Line(".pragma \"nounroll\"");
    // A trip may find what the trip before has assigned.
    ++loops_;
    body();
    Line("add.s{0} {1}, {1}, {2}", bits, counter, step);
    test();
    Line("@{} bra {}", goes_on, top);
  });
}

std::string PtxWriter::Finish(uint32_t parameter_bytes, std::string_view directives) const {
  std::string registers;
  for (const auto& [type, count] : registers_) {
    registers += fmt::format("  .reg .{0} %{0}_<{1}>;\n", type, count);
  }
  return fmt::format(
      ".visible .entry {}(.param .align 8 .b8 {}[{}])\n{}\n{{\n{}"
      "  .reg .pred %true, %false;\n  mov.pred %true, -1;\n  mov.pred %false, 0;\n{}  ret;\n}}\n",
      symbol_, Parameter(), parameter_bytes, directives, registers, body_);
}

}  // namespace kcd::ir
