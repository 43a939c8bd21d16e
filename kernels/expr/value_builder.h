// Eager PyTorch's operations on Values: type promotion, rounding, and the flow of faults.

#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.h"
#include "kernels/expr/compiler.h"

namespace kcd::expr {

// The first error is kept in status(). Calls after it are safe, and what they give means nothing.
class ValueBuilder {
 public:
  ValueBuilder(Graph& graph, std::vector<Fault>& faults, Source source)
      : graph_(graph), faults_(faults), source_(source) {}

  Graph& graph() { return graph_; }
  const absl::Status& status() const { return status_; }

  // Where errors and faults are placed from now on, and the operator or function that they name.
  void MoveTo(size_t offset, std::string_view spelling);
  // Says whether the next results are going to be rounded to their dtype. If not, a product or a
  // quotient gains nothing from rounding its arguments to 16 bits.
  void ExpectRounding(bool expected) { expects_rounding_ = expected; }
  // Whether, since the last call, a 16-bit argument was rounded.
  bool TakeRoundedArgument() { return std::exchange(rounded_argument_, false); }
  // Since the last call, the arguments of another dtype that were rounded to 16 bits, and those
  // that a 16-bit product or quotient took as they are.
  std::vector<NodeId> TakeConverted() { return std::exchange(converted_, {}); }
  std::vector<NodeId> TakeUnconverted() { return std::exchange(unconverted_, {}); }

  Value Fail(std::string_view message);
  // Fails with "`spelling` `complaint`".
  Value Refuse(std::string_view complaint);

  // Python numbers.
  Value Bool(bool value);
  Value Int(int64_t value);
  Value Float(double value);
  // `node` is cast to what `dtype` is computed in.
  Value Leaf(NodeId node, DType dtype, Standing standing);

  // A primitive that takes one or two numbers, with PyTorch's promotion.
  Value Apply(Op op, std::initializer_list<Value> args);
  Value Where(Value condition, Value if_true, Value if_false);
  Value Cast(Value value, DType dtype);
  // Gives it another dtype, and leaves any rounding to 16 bits for later.
  Value Retyped(Value value, DType dtype);
  // As it would be after a trip through memory.
  Value Settled(Value value);
  // Converts an argument to the common dtype as eager does, which rounds a tensor of another dtype.
  Value Converted(Value value, DType dtype);
  // As Tensor.item().
  Value AsNumber(Value value);
  // `value != 0`.
  Value Truth(Value value);
  // Adds a fault to an integer Python number where `dtype` cannot hold it.
  Value Fitted(Value value, DType dtype);
  Value LookUp(const Scope::Tensor& tensor, std::span<const Value> indices, bool clamp);

  // The dtype that `values` promote to, which with `as_float` is a float.
  DType CommonType(std::span<const Value> values, bool as_float = false);
  // The faults of either.
  NodeId Join(NodeId faults, NodeId more) { return graph_.Apply(Op::kOr, {faults, more}); }
  NodeId NoFaults() { return graph_.Int(DType::kInt32, 0); }

 private:
  // The node of `value` as a `dtype`, not rounded or rounded.
  NodeId Promoted(Value value, DType dtype);
  NodeId Rounded(Value value, DType dtype);
  bool IsExact(NodeId node, DType dtype) const;
  // For an operation that may give `value` as its result, and so rounds even a Python number.
  Value Selectable(Value value, DType dtype);
  // For an operation that is done in `dtype`.
  Value Operand(Op op, Value value, bool is_last, DType dtype);
  NodeId Power(NodeId base, NodeId exponent);
  NodeId LogicalFaults(Op op, Value a, Value b);
  void CheckLiteralOverflow(Op op, std::span<const NodeId> args, NodeId result);
  // The faults of a value that is wrong where `condition` holds.
  NodeId Raise(NodeId condition, std::string_view message);

  Graph& graph_;
  std::vector<Fault>& faults_;
  Source source_;
  absl::Status status_;
  size_t offset_ = 0;
  std::string_view spelling_;
  bool expects_rounding_ = false;
  bool rounded_argument_ = false;
  std::vector<NodeId> converted_;
  std::vector<NodeId> unconverted_;
};

}  // namespace kcd::expr
