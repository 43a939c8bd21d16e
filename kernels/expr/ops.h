// The primitive operations of a Graph, and the one table that describes them.
//
// The language's other functions (functions.cc) are built from these, so that ranges, the emitter
// and the interpreter need to know nothing else.

#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "proto/support/dtype.h"

namespace kcd::expr {

// Unless a comment says otherwise, an operation's arguments and result have one dtype, and it means
// what PyTorch's function of that name does. Integers wrap. None can trap.
enum class Op : uint8_t {
  // Leaves.
  kConstant,
  kVariable,
  kScalar,
  kAddress,  // Of a tensor's first element. Its dtype is the element's, and only kLoad takes it.
  kSize,
  kStride,

  kLoad,    // (address, integer offset in elements)
  kCast,    // To the node's dtype.
  kSelect,  // (bool, if true, if false)

  // These give a bool.
  kEq,
  kNe,
  kLt,
  kLe,
  kSignbit,

  // Bitwise on integers, logical on bools.
  kNot,
  kAnd,
  kOr,
  kXor,
  kShiftLeft,
  kShiftRight,

  kNeg,
  kAbs,
  kAdd,
  kSub,
  kMul,
  kMin,
  kMax,
  // As kMax and kMin, except that at a tie the first argument gets all of the gradient.
  kClampMin,
  kClampMax,
  kPow,
  // On integers, these four give 0 for a divisor of 0.
  kFloorDiv,
  kMod,
  kTruncDiv,
  kFmod,

  // Floats alone.
  kDiv,
  kCopysign,
  kAtan2,
  kHypot,
  kFloor,
  kCeil,
  kTrunc,
  kRound,
  kSqrt,
  kRsqrt,
  kExp,
  kExp2,
  kExpm1,
  kLog,
  kLog2,
  kLog10,
  kLog1p,
  kSin,
  kCos,
  kTan,
  kAsin,
  kAcos,
  kAtan,
  kSinh,
  kCosh,
  kTanh,
  kAsinh,
  kAcosh,
  kAtanh,
  kErf,
  kErfc,
  kSigmoid,
};

// The dtypes that an operation takes.
enum Domain : uint8_t { kBools = 1, kIntegers = 2, kFloats = 4 };

// A header of scalar functions in kernels/device/. Smaller ones take less time to compile.
enum class Header : uint8_t {
  kBasic,   // scalar_basic.cuh, whose functions take a few instructions each.
  kCommon,  // scalar_common.cuh
  kTrig,    // scalar_trig.cuh
  kFull,    // scalar.cuh
};

struct OpInfo {
  Op op;
  // PyTorch's name.
  std::string_view name;
  // The function in kernels/device/scalar.cuh.
  std::string_view device_name;
  int arity = 0;
  // A set of Domain.
  unsigned domain = 0;
  // The smallest header that defines `device_name`.
  Header header = Header::kBasic;
  // It has no arguments.
  bool is_leaf = false;
  // It is a leaf that reaches the kernel as a parameter.
  bool is_capture = false;
  // It is a leaf, a load, a cast or a select, and so not a function that code calls by `name`.
  bool is_structural = false;
  bool gives_bool = false;
  // It compiles to tens of instructions or more.
  bool is_long = false;
  // It gives a whole quotient or its remainder.
  bool divides = false;
  bool rounds_to_integer = false;
  // Its result is an argument, or an argument's sign or whole part, and so fits their dtype.
  bool keeps_bits = false;
  // The last bit of an argument can make the result jump, or take the argument out of its domain.
  bool is_sensitive = false;
  // Whether the device function takes the template argument kApproximate, or kNoCall.
  bool has_approximate_form = false;
  bool has_no_call_form = false;
  // The meaning of an operation on floats alone, in more precision than any dtype has.
  long double (*real)(long double, long double) = nullptr;
};

const OpInfo& Info(Op op);
std::span<const OpInfo> AllOps();

inline bool IsLeaf(Op op) { return Info(op).is_leaf; }
inline bool IsCapture(Op op) { return Info(op).is_capture; }
inline bool GivesBool(Op op) { return Info(op).gives_bool; }
inline bool IsLong(Op op) { return Info(op).is_long; }

// The primitive reductions. kAny and kAll are bitwise. The maxima and minima need a row that is not
// empty.
enum class Fold : uint8_t { kSum, kProd, kAny, kAll, kMax, kMin, kArgMax, kArgMin };

struct FoldInfo {
  Fold fold;
  // The operation that combines two elements.
  Op combine;
  // Whether the result is the int64 position of the first element that equals the combined value.
  bool gives_position = false;
};

const FoldInfo& Info(Fold fold);

constexpr Domain DomainOf(DType dtype) {
  if (IsFloat(dtype)) return kFloats;
  return dtype == DType::kBool ? kBools : kIntegers;
}

// The 8- and 16-bit floats, which are loaded, cast and selected, but never computed with.
constexpr bool IsStorageOnly(DType dtype) {
  return IsFloat(dtype) && dtype != DType::kFloat32 && dtype != DType::kFloat64;
}
constexpr DType ComputeType(DType dtype) { return IsStorageOnly(dtype) ? DType::kFloat32 : dtype; }

// One value of a dtype that is known from elsewhere. Bools and integers use `i`, and floats `f`.
struct Number {
  int64_t i = 0;
  double f = 0;
};

}  // namespace kcd::expr
