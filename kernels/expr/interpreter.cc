#include "kernels/expr/interpreter.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

namespace kcd::expr {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct FloatFormat {
  int fraction_bits;
  // The exponent of the least normal number.
  int min_exponent;
  double max;
  // The value that a magnitude past the largest finite one rounds to.
  double overflow;
};

FloatFormat FormatOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3:
      return {3, -6, 448, 448};
    case DType::kFloat8E5M2:
      return {2, -14, 57344, kInfinity};
    case DType::kFloat16:
      return {10, -14, 65504, kInfinity};
    default:
      return {7, -126, 0x1.fep127, kInfinity};
  }
}

// PyTorch reaches the narrow floats through float32, and so rounds a float64 twice.
double Round(double x, DType dtype) {
  if (dtype == DType::kFloat64) return x;
  x = static_cast<float>(x);
  if (dtype == DType::kFloat32 || x == 0 || std::isnan(x)) return x;
  const FloatFormat format = FormatOf(dtype);
  if (std::isfinite(x)) {
    const int unit = std::max(std::ilogb(x), format.min_exponent) - format.fraction_bits;
    x = std::ldexp(std::nearbyint(std::ldexp(x, -unit)), unit);
  }
  return std::abs(x) > format.max ? std::copysign(format.overflow, x) : x;
}

double Decode(uint32_t bits, DType dtype) {
  const FloatFormat format = FormatOf(dtype);
  const uint32_t sign = 1U << (8 * SizeOf(dtype) - 1);
  const uint32_t one = 1U << format.fraction_bits;
  const uint32_t fraction = bits % one;
  const auto exponent = static_cast<int>(bits % sign / one);
  double x = std::ldexp(exponent == 0 ? fraction : one + fraction,
                        std::max(exponent - 1, 0) + format.min_exponent - format.fraction_bits);
  if (x > format.max) x = fraction == 0 ? kInfinity : kNan;
  return (bits & sign) != 0 ? -x : x;
}

int64_t Wrap(__int128 x, DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return static_cast<int64_t>(x & 1);
    case DType::kUint8:
      return static_cast<uint8_t>(x);
    case DType::kInt8:
      return static_cast<int8_t>(x);
    case DType::kInt16:
      return static_cast<int16_t>(x);
    case DType::kInt32:
      return static_cast<int32_t>(x);
    default:
      return static_cast<int64_t>(x);
  }
}

int64_t Saturate(double x, Range range) {
  if (std::isnan(x)) return 0;
  if (x <= static_cast<double>(range.min)) return range.min;
  return x >= static_cast<double>(range.max) ? range.max : static_cast<int64_t>(x);
}

uint64_t Power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  for (int bit = 63; bit >= 0; --bit) {
    result *= result;
    if (((exponent >> bit) & 1) != 0) result *= base;
  }
  return result;
}

__int128 OnIntegers(Op op, int bits, __int128 a, __int128 b) {
  const bool shift_fits = b >= 0 && b < bits;
  const __int128 fmod = b == 0 ? 0 : a % b;
  const __int128 mod = fmod != 0 && (fmod < 0) != (b < 0) ? fmod + b : fmod;
  switch (op) {
    case Op::kNot:
      return ~a;
    case Op::kAnd:
      return a & b;
    case Op::kOr:
      return a | b;
    case Op::kXor:
      return a ^ b;
    case Op::kShiftLeft:
      return shift_fits ? a << b : 0;
    case Op::kShiftRight:
      return a >> (shift_fits ? b : bits);
    case Op::kNeg:
      return -a;
    case Op::kAbs:
      return a < 0 ? -a : a;
    case Op::kAdd:
      return a + b;
    case Op::kSub:
      return a - b;
    case Op::kMul:
      return a * b;
    case Op::kMin:
    case Op::kClampMax:
      return std::min(a, b);
    case Op::kMax:
    case Op::kClampMin:
      return std::max(a, b);
    case Op::kPow:
      return Power(static_cast<int64_t>(a), static_cast<int64_t>(b));
    case Op::kFloorDiv:
      return b == 0 ? 0 : (a - mod) / b;
    case Op::kMod:
      return mod;
    case Op::kTruncDiv:
      return b == 0 ? 0 : a / b;
    case Op::kFmod:
      return fmod;
    default:
      throw std::logic_error("not an operation on integers");
  }
}

// As Python's, the quotient that goes with an exact remainder.
template <class T>
T FloorDiv(T a, T b) {
  if (b == 0) return a / b;
  const T fmod = std::fmod(a, b);
  T quotient = (a - fmod) / b;
  if (fmod != 0 && (fmod < 0) != (b < 0)) quotient -= 1;
  if (quotient == 0) return std::copysign(T{0}, a / b);
  const T floor = std::floor(quotient);
  return quotient - floor > T{0.5} ? floor + 1 : floor;
}

template <class T>
T OnFloats(Op op, T a, T b) {
  switch (op) {
    case Op::kNeg:
      return -a;
    case Op::kAbs:
      return std::abs(a);
    case Op::kAdd:
      return a + b;
    case Op::kSub:
      return a - b;
    case Op::kMul:
      return a * b;
    case Op::kDiv:
      return a / b;
    case Op::kSqrt:
      return std::sqrt(a);
    case Op::kMin:
    case Op::kClampMax:
      return std::isnan(b) ? b : std::min(a, b);
    case Op::kMax:
    case Op::kClampMin:
      return std::isnan(b) ? b : std::max(a, b);
    case Op::kPow:
      return static_cast<T>(std::pow(static_cast<long double>(a), static_cast<long double>(b)));
    case Op::kFloorDiv:
      return FloorDiv(a, b);
    case Op::kMod: {
      const T fmod = std::fmod(a, b);
      return fmod != 0 && (fmod < 0) != (b < 0) ? fmod + b : fmod;
    }
    case Op::kTruncDiv:
      return std::trunc(a / b);
    case Op::kFmod:
      return std::fmod(a, b);
    default:
      return static_cast<T>(Info(op).real(a, b));
  }
}

template <class T>
bool Test(Op op, T a, T b) {
  switch (op) {
    case Op::kEq:
      return a == b;
    case Op::kNe:
      return a != b;
    case Op::kLt:
      return a < b;
    case Op::kLe:
      return a <= b;
    default:
      return std::signbit(static_cast<double>(a));
  }
}

template <class T>
T Read(const void* element) {
  T value;
  std::memcpy(&value, element, sizeof value);
  return value;
}

}  // namespace

Number Convert(Number value, DType from, DType to) {
  if (to == DType::kBool) return {.i = IsFloat(from) ? value.f != 0 : value.i != 0};
  if (IsInteger(to)) {
    if (!IsFloat(from)) return {.i = Wrap(value.i, to)};
    return {.i = Wrap(Saturate(value.f, to == DType::kInt32 ? RangeOf(to) : Range{}), to)};
  }
  if (IsFloat(from)) return {.f = Round(value.f, to)};
  if (to == DType::kFloat64) return {.f = static_cast<double>(value.i)};
  return {.f = Round(static_cast<float>(value.i), to)};
}

Number Evaluate(Op op, DType dtype, std::span<const Number> args) {
  const Number a = args.front();
  const Number b = args.back();
  if (op == Op::kSelect) return a.i != 0 ? args[1] : b;
  if (GivesBool(op)) return {.i = IsFloat(dtype) ? Test(op, a.f, b.f) : Test(op, a.i, b.i)};
  if (dtype == DType::kFloat64) return {.f = OnFloats(op, a.f, b.f)};
  if (IsFloat(dtype)) return {.f = OnFloats(op, static_cast<float>(a.f), static_cast<float>(b.f))};
  return {.i = Wrap(OnIntegers(op, 8 * SizeOf(dtype), a.i, b.i), dtype)};
}

Number ReadElement(const void* element, DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return {.i = Read<uint8_t>(element) != 0};
    case DType::kUint8:
    case DType::kInt8:
      return {.i = Wrap(Read<uint8_t>(element), dtype)};
    case DType::kInt16:
      return {.i = Read<int16_t>(element)};
    case DType::kInt32:
      return {.i = Read<int32_t>(element)};
    case DType::kInt64:
      return {.i = Read<int64_t>(element)};
    case DType::kFloat32:
      return {.f = Read<float>(element)};
    case DType::kFloat64:
      return {.f = Read<double>(element)};
    default:
      return {.f = Decode(SizeOf(dtype) == 1 ? Read<uint8_t>(element) : Read<uint16_t>(element),
                          dtype)};
  }
}

std::vector<Number> Interpret(const Graph& graph, std::span<const NodeId> wanted,
                              const Inputs& inputs) {
  std::vector<Number> values(graph.size());
  for (const NodeId id : graph.Reachable(wanted)) {
    const Node& node = graph[id];
    std::array<Number, 3> args;
    std::ranges::transform(node.args(), args.begin(), [&](NodeId arg) { return values[arg]; });
    if (node.op == Op::kConstant || node.op == Op::kAddress) {
      values[id] = node.value;
    } else if (IsLeaf(node.op)) {
      values[id] = inputs.leaf(node);
    } else if (node.op == Op::kLoad) {
      values[id] = inputs.load(graph[node.arg[0]].operand, args[1].i);
    } else if (node.op == Op::kCast) {
      values[id] = Convert(args[0], graph[node.arg[0]].dtype, node.dtype);
    } else {
      values[id] = Evaluate(node.op, graph[node.args().back()].dtype,
                            std::span(args).first(node.args().size()));
    }
  }
  std::vector<Number> results;
  results.reserve(wanted.size());
  for (const NodeId id : wanted) results.push_back(values[id]);
  return results;
}

}  // namespace kcd::expr
