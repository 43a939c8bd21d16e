// Chooses which 16-bit values of a program are rounded where they are computed.
//
// A float32 that is left unrounded is quicker and more accurate, but it must never meet its own
// rounded form: an element could then pass its row's maximum, say, and give a NaN that eager lacks.
//
// A value is rounded, for all its uses, if:
//
// - It is an output, or the result of a cast to 16 bits.
// - It is an argument of a cast, a comparison, argmax, argmin, floor and its like, //, %, fmod,
//   asin, acos or acosh, where its last bit can decide the result.
// - It lies on one of two paths that part and meet again, and either of them rounds. Both are then
//   rounded after each operation, so cast(amax(x) * 0.7, float32) - x * 0.7 is never negative.
//   Steps into and out of a sum that nothing else uses stay wide, such as a norm's squares.
// - It leads, in 16 bits, to a root, a logarithm, a fractional power, asin, acos, acosh or atanh
//   whose argument comes from a difference, or from a sum whose terms may differ in sign. A scalar
//   or a 0-d tensor counts as positive, so rsqrt(mean(x * x) + eps) stays wide.
//
// An operand of another dtype is converted much as in eager on a GPU:
//
// - A tensor is rounded to 16 bits first, so an int64 257 minus a bfloat16 256 is 0. A 0-d factor
//   or divisor is not, so a float16 can be scaled by 65536. Nor is an operand of a product or
//   quotient that itself stays wide, which one that meets the operand's rounded form never does.
// - A Python number is rounded only where it may be the result (where, clamp, maximum and their
//   like), in a comparison, %, fmod and **, and as the dividend of //. So a bfloat16 that holds
//   3.14 equals the literal 3.14.

#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/expr/typed_node.h"

namespace kcd::expr {

enum class Rounding : uint8_t {
  kNever,
  // Only an output uses the value, and the store rounds it.
  kWhenStored,
  kAtOnce,
};

// What one term of a program did. Terms with the same node and dtype are one value.
struct EvaluatedTerm {
  // The result before and after the rounding that was asked for. Text and `None` have neither.
  std::optional<TypedNode> computed;
  std::optional<TypedNode> value;
  // The indices of the earlier terms that are its arguments.
  std::vector<int> arguments;
  // The operator or function, if it is one.
  std::string_view operation;
  std::optional<double> constant;
  // The nodes of arguments of another dtype: those that it rounded to 16 bits, and those that it
  // took as they are into a 16-bit product or quotient.
  std::vector<NodeId> converted;
  std::vector<NodeId> unconverted;
  // Whether the term rounded a 16-bit argument, as a cast or a comparison does.
  bool rounds_arguments = false;
  // Whether the term converts a tensor of another dtype to 16 bits.
  bool narrows = false;
  // Whether the term adds up a row.
  bool sums = false;
  // Whether the term only moves its arguments' elements to other places.
  bool moves = false;
  bool is_output = false;
};

// Raises entries of `roundings`, which has one for each step, and tells whether it changed any.
// Rounding can make two values one, so the program must then be evaluated and looked at again.
bool RaiseRoundings(std::span<const EvaluatedTerm> steps, std::span<Rounding> roundings);

}  // namespace kcd::expr
