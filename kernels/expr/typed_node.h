// What an expression stands for: a node, with the type that eager PyTorch would give it.

#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/expr/graph.h"

namespace kcd::expr {

// The kinds of operand that PyTorch's type promotion tells apart.
enum class OperandKind : uint8_t { kPythonNumber, kZeroDimTensor, kTensor };

// The kind with the higher priority in type promotion. A tensor outranks a 0-d tensor, which
// outranks a Python number.
constexpr OperandKind Dominant(OperandKind a, OperandKind b) {
  return a == OperandKind::kTensor || b == OperandKind::kPythonNumber ? a : b;
}

struct TypedNode {
  // The node's dtype is ComputeType(dtype), so a 16-bit float is a float32 that may not yet be
  // rounded.
  NodeId node = -1;
  DType dtype = DType::kBool;
  OperandKind kind = OperandKind::kTensor;
  // An int32 node, whose bit n is set where fault n happened and can reach this value. It is the
  // constant 0 if none can.
  NodeId faults = -1;
  // Whether the expression, as it is written, can change along a reduced dimension. The Compiler
  // sets this.
  bool varies = false;
  // Whether it is an 8- or 16-bit float that rounding to its dtype would not change.
  bool exact = false;
  // In a program, the number that its TensorScope has for the value's shape. 0 is that of a 0-d
  // tensor.
  int shape = 0;
};

// An argument of a call. One with no value, text or items is `None`.
struct Argument {
  std::optional<TypedNode> value;
  std::optional<std::string_view> text;
  std::optional<std::vector<TypedNode>> items;
  std::string_view keyword;
};

inline OperandKind DominantKind(std::span<const TypedNode> operands) {
  OperandKind kind = OperandKind::kPythonNumber;
  for (const TypedNode& operand : operands) kind = Dominant(kind, operand.kind);
  return kind;
}

// Something that went wrong in one evaluation. The graph goes on with a harmless value.
struct Fault {
  // For LaunchPlan.faults.
  std::string message;
  // A bool node that is true where it happens, whether or not it reaches a result.
  NodeId condition = -1;
};

}  // namespace kcd::expr
