#include "kernels/ir/ptx_scalars.h"

#include <algorithm>
#include <cmath>

#include "kernels/expr/emitter.h"
#include "kernels/expr/interpreter.h"

namespace kcd::ir {
namespace {

using expr::Op;

bool IsWord(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }

// The type that instructions compute with, such as "s32" or "f64".
std::string NumberType(DType dtype) {
  return fmt::format("{}{}", IsFloat(dtype) ? 'f' : 's', SizeOf(dtype) == 8 ? 64 : 32);
}

// The type that loads and stores move, such as "s8" or "b32".
std::string MemoryType(DType dtype) {
  const bool is_signed = dtype == DType::kInt8 || dtype == DType::kInt16;
  return fmt::format("{}{}", is_signed ? 's' : SizeOf(dtype) < 4 ? 'u' : 'b', 8 * SizeOf(dtype));
}

// The instruction for an operation on two values of `dtype`, or "".
std::string Opcode(Op op, DType dtype) {
  static const std::map<Op, std::string_view> kComparisons = {
      {Op::kEq, "eq"}, {Op::kNe, "ne"}, {Op::kLt, "lt"}, {Op::kLe, "le"}};
  static const std::map<Op, std::string_view> kBitwise = {
      {Op::kNot, "not"}, {Op::kAnd, "and"}, {Op::kOr, "or"}, {Op::kXor, "xor"}};
  static const std::map<Op, std::string_view> kOnFloats = {
      {Op::kNeg, "neg"}, {Op::kAdd, "add.rn"}, {Op::kSub, "sub.rn"}, {Op::kMul, "mul.rn"}};
  static const std::map<Op, std::string_view> kOnWords = {
      {Op::kNeg, "neg"}, {Op::kAdd, "add"}, {Op::kSub, "sub"},      {Op::kMul, "mul.lo"},
      {Op::kMin, "min"}, {Op::kMax, "max"}, {Op::kClampMin, "max"}, {Op::kClampMax, "min"}};
  const bool is_bool = dtype == DType::kBool;
  if (expr::IsStorageOnly(dtype)) return "";
  if (kComparisons.contains(op) && !is_bool) {
    // NaN is unequal to all.
    return fmt::format("setp.{}{}.{}", kComparisons.at(op),
                       op == Op::kNe && IsFloat(dtype) ? "u" : "", NumberType(dtype));
  }
  if (kBitwise.contains(op) && (is_bool || IsWord(dtype))) {
    return fmt::format("{}.{}", kBitwise.at(op), RegisterType(dtype));
  }
  const auto& arithmetic = IsFloat(dtype) ? kOnFloats : kOnWords;
  if (!arithmetic.contains(op) || !(IsFloat(dtype) || IsWord(dtype))) return "";
  return fmt::format("{}.{}", arithmetic.at(op), NumberType(dtype));
}

// The factor that gives the same bits as a division by a power of two.
std::optional<double> ExactFactor(const expr::Graph& graph, const expr::Node& node) {
  if (node.op != Op::kDiv) return std::nullopt;
  const double divisor = graph.ConstantValue(node.arg[1]).value_or(0);
  int exponent = 0;
  const bool is_exact = std::abs(std::frexp(divisor, &exponent)) == 0.5 && std::abs(exponent) < 100;
  return is_exact ? std::optional(1 / divisor) : std::nullopt;
}

// The result, where an unrolled loop's counter decides it. Floats are left to the GPU, whose
// functions may round otherwise.
std::optional<Operand> Folded(Op op, DType dtype, std::span<const Operand> args) {
  if (op == Op::kSelect) {
    return args[0].constant ? std::optional(args[*args[0].constant != 0 ? 1 : 2]) : std::nullopt;
  }
  if (IsFloat(dtype)) return std::nullopt;
  std::vector<expr::Number> numbers;
  for (const Operand& arg : args) {
    if (arg.constant) numbers.push_back({.i = *arg.constant});
  }
  if (numbers.size() == args.size()) {
    const expr::Number value = op == Op::kCast ? expr::Convert(numbers[0], args[0].dtype, dtype)
                                               : expr::Evaluate(op, args.back().dtype, numbers);
    return PtxWriter::Int(value.i, dtype);
  }
  if (numbers.empty()) return std::nullopt;
  const Operand& known = args[args[0].constant ? 0 : 1];
  const Operand& other = args[args[0].constant ? 1 : 0];
  const bool is_bool = dtype == DType::kBool;
  if (known.constant == 0 && (op == Op::kAdd || op == Op::kOr)) return other;
  if (known.constant == 0 && (op == Op::kMul || op == Op::kAnd)) return known;
  if (known.constant == 1 && (op == Op::kMul || (op == Op::kAnd && is_bool))) return other;
  return std::nullopt;
}

}  // namespace

Operand PtxScalars::Of(NodeId node) {
  if (const Operand* known = names_.Find(node)) return *known;
  std::set<NodeId> needed;
  for (std::vector pending = {node}; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (names_.Find(id) != nullptr || !needed.insert(id).second) continue;
    pending.insert(pending.end(), graph_[id].args().begin(), graph_[id].args().end());
  }
  for (const NodeId id : needed) names_.Add(id, Compute(id));
  return *names_.Find(node);
}

Operand PtxScalars::Leaf(NodeId id) {
  const expr::Node& node = graph_[id];
  if (node.op == Op::kVariable) throw std::logic_error("a variable has no value");
  if (node.op != Op::kConstant) {
    return Member(expr::CaptureName(id), node.op == Op::kAddress ? DType::kInt64 : node.dtype);
  }
  if (!IsFloat(node.dtype)) return PtxWriter::Int(node.value.i, node.dtype);
  const Operand number = PtxWriter::Float(node.value.f, expr::ComputeType(node.dtype));
  return number.dtype == node.dtype ? number : Cast(number, node.dtype).value();
}

Operand PtxScalars::Compute(NodeId id) {
  const expr::Node& node = graph_[id];
  if (expr::IsLeaf(node.op)) return Leaf(id);
  std::vector<Operand> args;
  for (const NodeId arg : node.args()) args.push_back(*names_.Find(arg));
  if (node.op == Op::kLoad) {
    return Load("global", Advance({args[0]}, args[1], node.dtype).Text(), node.dtype, true);
  }
  const auto approximate = [this](NodeId each) { return kernel_.approximate.contains(each); };
  Op op = node.op;
  std::optional<double> factor =
      expr::Emitter(graph_, {.approximate = approximate}).ApproximateFactor(id);
  if (!factor) factor = ExactFactor(graph_, node);
  if (factor) {
    op = Op::kMul;
    args[1] = PtxWriter::Float(*factor, node.dtype);
  }
  if (std::optional<Operand> result = Instruction(op, node.dtype, args)) return *std::move(result);
  return AsRoutine(id, args);
}

std::optional<Operand> PtxScalars::Instruction(Op op, DType dtype, std::span<const Operand> args) {
  if (std::optional<Operand> folded = Folded(op, dtype, args)) return folded;
  if (op == Op::kCast) return Cast(args[0], dtype);
  if (op == Op::kSelect && dtype != DType::kBool) {
    const bool is_real = IsFloat(dtype) && !expr::IsStorageOnly(dtype);
    return out_.Pure(dtype,
                     "selp." + (is_real ? NumberType(dtype) : std::string(RegisterType(dtype))),
                     fmt::format("{}, {}, {}", args[1], args[2], args[0]));
  }
  const std::string operands = fmt::to_string(fmt::join(args, ", "));
  const int bits = 8 * SizeOf(dtype);
  if ((op == Op::kShiftLeft || op == Op::kShiftRight) && IsWord(dtype) && args[1].constant >= 0 &&
      args[1].constant < bits) {
    return out_.Pure(dtype, fmt::format("{}{}", op == Op::kShiftLeft ? "shl.b" : "shr.s", bits),
                     operands);
  }
  const bool tests_nan = op == Op::kNe && IsFloat(args[0].dtype) && args[0].text == args[1].text;
  const std::string opcode =
      tests_nan ? "setp.nan." + NumberType(args[0].dtype) : Opcode(op, args[0].dtype);
  return opcode.empty() ? std::nullopt : std::optional(out_.Pure(dtype, opcode, operands));
}

std::optional<Operand> PtxScalars::Cast(const Operand& value, DType dtype) {
  if (const auto word = words_.find(value.text);
      word != words_.end() && value.dtype == DType::kBFloat16 && dtype == DType::kFloat32) {
    return out_.Pure(dtype, "and.b32", word->second.text + ", 0xffff0000");
  }
  if (value.dtype == DType::kFloat32 && expr::IsStorageOnly(dtype)) {
    return Operand{NarrowPair(dtype, value, PtxWriter::Float(0, value.dtype)).text, dtype};
  }
  if (IsFloat(value.dtype)) return std::nullopt;
  if (dtype == DType::kBool) {
    return out_.Pure(dtype, "setp.ne." + NumberType(value.dtype), value.text + ", 0");
  }
  if (!IsWord(dtype)) return std::nullopt;
  if (value.dtype == DType::kBool) {
    return out_.Pure(dtype, "selp." + NumberType(dtype), "1, 0, " + value.text);
  }
  if (RegisterType(value.dtype) == RegisterType(dtype)) return Operand{value.text, dtype};
  return out_.Pure(dtype, fmt::format("cvt.{}.{}", NumberType(dtype), NumberType(value.dtype)),
                   value.text);
}

Operand PtxScalars::AsRoutine(NodeId id, std::span<const Operand> args) {
  const expr::Node& node = graph_[id];
  const auto approximate = [&](NodeId each) {
    return each == id && kernel_.approximate.contains(id);
  };
  expr::Emitter emitter(graph_, {.approximate = approximate});
  // ptxas makes as much of a constant in any other operation as the C++ compiler does.
  const bool is_reciprocal = node.op == Op::kDiv && graph_.ConstantValue(node.arg[0]) == 1.0;
  const bool keeps_constants = is_reciprocal || node.op == Op::kPow ||
                               (expr::Info(node.op).divides && node.dtype != DType::kInt32);
  std::vector<RoutineArgument> passed;
  for (size_t i = 0; i < args.size(); ++i) {
    if (keeps_constants && graph_[node.arg[i]].op == Op::kConstant) continue;
    emitter.Bind(node.arg[i], fmt::format("a{}", passed.size()));
    passed.push_back({args[i]});
  }
  return out_.Inline({emitter.Compute(id), {expr::IncludeLine(node.op)}}, node.dtype, passed);
}

Operand PtxScalars::NarrowPair(DType dtype, const Operand& low, const Operand& high) {
  return out_.Inline({fmt::format("op::NarrowPair<{}>(a0, a1)", expr::CType(dtype))}, DType::kInt32,
                     std::array<RoutineArgument, 2>{{{low}, {high}}});
}

Operand PtxScalars::Apply(Op op, const Operand& a, const Operand& b) {
  return Instruction(op, expr::GivesBool(op) ? DType::kBool : a.dtype, std::array{a, b}).value();
}

Operand PtxScalars::Member(std::string_view name, DType dtype) {
  const uint32_t offset = parameters_.offset + parameters_.members.OffsetOf(name);
  return Load("param", fmt::format("[{}+{}]", parameters_.base, offset), dtype, true);
}

PtxAddress PtxScalars::Advance(const PtxAddress& address, const Operand& elements, DType dtype) {
  constexpr int64_t kNear = 1 << 20;
  const int size = SizeOf(dtype);
  if (elements.constant > -kNear && elements.constant < kNear) {
    return {address.base, address.offset + *elements.constant * size};
  }
  const DType width = address.base.dtype;
  const Operand index = SizeOf(elements.dtype) > SizeOf(width)
                            ? Instruction(Op::kCast, width, {&elements, 1}).value()
                            : elements;
  const bool widens = SizeOf(index.dtype) < 8 && width == DType::kInt64;
  const Operand bytes = out_.Pure(width, widens ? "mul.wide.s32" : "mul.lo." + NumberType(width),
                                  fmt::format("{}, {}", index, size));
  return {Apply(Op::kAdd, address.base, bytes), address.offset};
}

Operand PtxScalars::Load(std::string_view space, const std::string& address, DType dtype,
                         bool is_pure) {
  const DType held = dtype == DType::kBool ? DType::kUint8 : dtype;
  const std::string opcode = fmt::format("ld.{}.{}", space, MemoryType(held));
  const Operand bits = is_pure ? out_.Pure(held, opcode, address) : out_.NewRegister(held);
  if (!is_pure) out_.Line("{} {}, {}", opcode, bits, address);
  return FromBits(bits, dtype);
}

void PtxScalars::Store(std::string_view space, const std::string& address, const Operand& value) {
  out_.Line("st.{}.{} {}, {}", space, MemoryType(value.dtype), address, ToBits(value));
}

Operand PtxScalars::FromBits(const Operand& bits, DType dtype) {
  return dtype == DType::kBool ? Cast(bits, dtype).value() : Operand{bits.text, dtype};
}

Operand PtxScalars::ToBits(const Operand& value) {
  return value.dtype == DType::kBool ? Cast(value, DType::kInt32).value() : value;
}

}  // namespace kcd::ir
