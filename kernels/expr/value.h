// What an expression stands for: a node, with the type that eager PyTorch would give it.

#pragma once

#include <string>

#include "kernels/expr/graph.h"

namespace kcd::expr {

// In type promotion, a later one outranks an earlier one of the same kind (bool, integer, float).
enum class Standing : uint8_t { kPythonNumber, kZeroDimTensor, kTensor };

struct Value {
  // Of ComputeType(dtype): a 16-bit float is a float32, which may not yet be rounded.
  NodeId node = -1;
  DType dtype = DType::kBool;
  Standing standing = Standing::kTensor;
  // An int32 node, whose bit n is set where fault n happened and can reach this value. It is the
  // constant 0 if none can.
  NodeId faults = -1;
  // Whether, as it is written, it can change along a reduced dimension. The Compiler sets this.
  bool varies = false;
  // Whether it is an 8- or 16-bit float that rounding to its dtype would not change.
  bool exact = false;
};

// Something that went wrong in one evaluation. The graph goes on with a harmless value.
struct Fault {
  // For LaunchPlan.faults.
  std::string message;
  // A bool node that is true where it happens, whether or not it reaches a result.
  NodeId condition = -1;
};

}  // namespace kcd::expr
