#include "kernels/expr/ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

namespace kcd::expr {
namespace {

using Real = long double;
using enum Header;
using enum Op;

constexpr unsigned kNumbers = kIntegers | kFloats;
constexpr unsigned kBits = kBools | kIntegers;
constexpr unsigned kAny = kBools | kNumbers;

// Each sets one of OpInfo's flags, which ops.h describes.
enum Trait : uint16_t {
  kLeaf = 1 << 0,
  kCapture = 1 << 1,
  kStructural = 1 << 2,
  kGivesBool = 1 << 3,
  kLong = 1 << 4,
  kDivides = 1 << 5,
  kRounds = 1 << 6,
  kKeepsBits = 1 << 7,
  kSensitive = 1 << 8,
  kApproximate = 1 << 9,
  kNoCall = 1 << 10,
};

constexpr OpInfo Row(Op op, std::string_view name, std::string_view device_name, int arity,
                     unsigned domain, Header header, unsigned traits = 0,
                     Real (*real)(Real, Real) = nullptr) {
  const auto has = [traits](Trait trait) { return (traits & trait) != 0; };
  return {.op = op,
          .name = name,
          .device_name = device_name,
          .arity = arity,
          .domain = domain,
          .header = header,
          .is_leaf = has(kLeaf),
          .is_capture = has(kCapture),
          .is_structural = has(kStructural),
          .gives_bool = has(kGivesBool),
          .is_long = has(kLong),
          .divides = has(kDivides),
          .rounds_to_integer = has(kRounds),
          .keeps_bits = has(kKeepsBits),
          .is_sensitive = has(kSensitive),
          .has_approximate_form = has(kApproximate),
          .has_no_call_form = has(kNoCall),
          .real = real};
}

#define KCD_UNARY(Name, name, header, traits, meaning)  \
  Row(k##Name, name, #Name, 1, kFloats, header, traits, \
      [](Real x, Real) -> Real { return meaning; })
#define KCD_BINARY(Name, name, header, traits, meaning) \
  Row(k##Name, name, #Name, 2, kFloats, header, traits, \
      [](Real x, Real y) -> Real { return meaning; })

constexpr std::array kOps = {
    Row(kConstant, "constant", "", 0, kAny, kBasic, kLeaf | kStructural),
    Row(kVariable, "variable", "", 0, kAny, kBasic, kLeaf | kStructural),
    Row(kScalar, "scalar", "", 0, kAny, kBasic, kLeaf | kCapture | kStructural),
    Row(kAddress, "address", "", 0, kAny, kBasic, kLeaf | kCapture | kStructural),
    Row(kSize, "size", "", 0, kIntegers, kBasic, kLeaf | kCapture | kStructural),
    Row(kStride, "stride", "", 0, kIntegers, kBasic, kLeaf | kCapture | kStructural),
    Row(kLoad, "load", "Load", 2, kIntegers, kBasic, kStructural),
    Row(kCast, "cast", "Cast", 1, kAny, kBasic, kStructural),
    Row(kSelect, "where", "", 3, kAny, kBasic, kStructural),

    Row(kEq, "eq", "", 2, kAny, kBasic, kGivesBool | kSensitive),
    Row(kNe, "ne", "", 2, kAny, kBasic, kGivesBool | kSensitive),
    Row(kLt, "lt", "", 2, kAny, kBasic, kGivesBool | kSensitive),
    Row(kLe, "le", "", 2, kAny, kBasic, kGivesBool | kSensitive),
    Row(kSignbit, "signbit", "Signbit", 1, kFloats, kBasic, kGivesBool | kSensitive),

    Row(kNot, "bitwise_not", "", 1, kBits, kBasic),
    Row(kAnd, "bitwise_and", "", 2, kBits, kBasic),
    Row(kOr, "bitwise_or", "", 2, kBits, kBasic),
    Row(kXor, "bitwise_xor", "", 2, kBits, kBasic),
    Row(kShiftLeft, "bitwise_left_shift", "ShiftLeft", 2, kIntegers, kBasic),
    Row(kShiftRight, "bitwise_right_shift", "ShiftRight", 2, kIntegers, kBasic),

    Row(kNeg, "neg", "Neg", 1, kNumbers, kBasic, kKeepsBits),
    Row(kAbs, "abs", "Abs", 1, kNumbers, kBasic, kKeepsBits),
    Row(kAdd, "add", "Add", 2, kNumbers, kBasic),
    Row(kSub, "sub", "Sub", 2, kNumbers, kBasic),
    Row(kMul, "mul", "Mul", 2, kNumbers, kBasic),
    Row(kMin, "minimum", "Min", 2, kNumbers, kBasic, kKeepsBits),
    Row(kMax, "maximum", "Max", 2, kNumbers, kBasic, kKeepsBits),
    Row(kClampMin, "clamp_min", "Max", 2, kNumbers, kBasic, kKeepsBits),
    Row(kClampMax, "clamp_max", "Min", 2, kNumbers, kBasic, kKeepsBits),
    Row(kPow, "pow", "Pow", 2, kNumbers, kFull, kLong),
    Row(kFloorDiv, "floor_divide", "FloorDiv", 2, kNumbers, kFull,
        kLong | kDivides | kSensitive | kNoCall),
    Row(kMod, "remainder", "Mod", 2, kNumbers, kFull, kLong | kDivides | kSensitive | kNoCall),
    Row(kTruncDiv, "div", "TruncDiv", 2, kNumbers, kFull, kLong | kDivides | kSensitive | kNoCall),
    Row(kFmod, "fmod", "Fmod", 2, kNumbers, kFull, kLong | kDivides | kSensitive | kNoCall),

    Row(kDiv, "true_divide", "Div", 2, kFloats, kCommon, kLong | kApproximate | kNoCall),
    KCD_BINARY(Copysign, "copysign", kFull, kKeepsBits, std::copysign(x, y)),
    KCD_BINARY(Atan2, "atan2", kFull, kLong | kNoCall, std::atan2(x, y)),
    KCD_BINARY(Hypot, "hypot", kFull, kLong | kNoCall, std::hypot(x, y)),
    KCD_UNARY(Floor, "floor", kFull, kKeepsBits | kSensitive | kRounds, std::floor(x)),
    KCD_UNARY(Ceil, "ceil", kFull, kKeepsBits | kSensitive | kRounds, std::ceil(x)),
    KCD_UNARY(Trunc, "trunc", kFull, kKeepsBits | kSensitive | kRounds, std::trunc(x)),
    KCD_UNARY(Round, "round", kFull, kKeepsBits | kSensitive | kRounds, std::nearbyint(x)),
    Row(kSqrt, "sqrt", "Sqrt", 1, kFloats, kCommon, kLong | kApproximate | kNoCall),
    KCD_UNARY(Rsqrt, "rsqrt", kCommon, kLong, 1 / std::sqrt(x)),
    KCD_UNARY(Exp, "exp", kCommon, kLong | kApproximate, std::exp(x)),
    KCD_UNARY(Exp2, "exp2", kCommon, kLong | kApproximate, std::exp2(x)),
    KCD_UNARY(Expm1, "expm1", kFull, kLong, std::expm1(x)),
    KCD_UNARY(Log, "log", kCommon, kLong | kApproximate, std::log(x)),
    KCD_UNARY(Log2, "log2", kCommon, kLong | kApproximate, std::log2(x)),
    KCD_UNARY(Log10, "log10", kFull, kLong, std::log10(x)),
    KCD_UNARY(Log1p, "log1p", kFull, kLong, std::log1p(x)),
    KCD_UNARY(Sin, "sin", kTrig, kLong | kNoCall, std::sin(x)),
    KCD_UNARY(Cos, "cos", kTrig, kLong | kNoCall, std::cos(x)),
    KCD_UNARY(Tan, "tan", kFull, kLong | kNoCall, std::tan(x)),
    KCD_UNARY(Asin, "asin", kFull, kLong | kSensitive, std::asin(x)),
    KCD_UNARY(Acos, "acos", kFull, kLong | kSensitive, std::acos(x)),
    KCD_UNARY(Atan, "atan", kFull, kLong, std::atan(x)),
    KCD_UNARY(Sinh, "sinh", kFull, kLong, std::sinh(x)),
    KCD_UNARY(Cosh, "cosh", kFull, kLong, std::cosh(x)),
    KCD_UNARY(Tanh, "tanh", kCommon, kLong | kApproximate, std::tanh(x)),
    KCD_UNARY(Asinh, "asinh", kFull, kLong | kNoCall, std::asinh(x)),
    KCD_UNARY(Acosh, "acosh", kFull, kLong | kSensitive | kNoCall, std::acosh(x)),
    KCD_UNARY(Atanh, "atanh", kFull, kLong, std::atanh(x)),
    KCD_UNARY(Erf, "erf", kCommon, kLong, std::erf(x)),
    KCD_UNARY(Erfc, "erfc", kFull, kLong, std::erfc(x)),
    KCD_UNARY(Sigmoid, "sigmoid", kCommon, kLong | kApproximate | kNoCall, 1 / (1 + std::exp(-x))),
};

constexpr std::array kFolds = {
    FoldInfo{Fold::kSum, kAdd},          FoldInfo{Fold::kProd, kMul},
    FoldInfo{Fold::kAny, kOr},           FoldInfo{Fold::kAll, kAnd},
    FoldInfo{Fold::kMax, kMax},          FoldInfo{Fold::kMin, kMin},
    FoldInfo{Fold::kArgMax, kMax, true}, FoldInfo{Fold::kArgMin, kMin, true},
};

// Gives each operation's row by the operation's number, so the table may list them in any order.
constexpr auto kRows = [] {
  std::array<const OpInfo*, kOps.size()> rows = {};
  for (const OpInfo& info : kOps) rows.at(static_cast<size_t>(info.op)) = &info;
  return rows;
}();
static_assert(std::ranges::count(kRows, nullptr) == 0, "an operation has two rows");

}  // namespace

const OpInfo& Info(Op op) { return *kRows.at(static_cast<size_t>(op)); }

const FoldInfo& Info(Fold fold) {
  const auto* row = std::ranges::find(kFolds, fold, &FoldInfo::fold);
  if (row == kFolds.end()) throw std::logic_error("a fold has no row");
  return *row;
}

std::span<const OpInfo> AllOps() { return kOps; }

}  // namespace kcd::expr
