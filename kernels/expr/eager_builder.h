// Eager PyTorch's operations on TypedNodes: type promotion, rounding, and the flow of faults.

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
class EagerBuilder {
 public:
  EagerBuilder(Graph& graph, std::vector<Fault>& faults, Source source)
      : graph_(graph), faults_(faults), source_(source) {}

  Graph& graph() { return graph_; }
  const absl::Status& status() const { return status_; }

  // Where errors and faults are placed from now on, and the operator or function that they name.
  void MoveTo(size_t offset, std::string_view spelling);
  size_t offset() const { return offset_; }
  // Says whether the next results are going to be rounded to their dtype. If not, a product or a
  // quotient gains nothing from rounding its arguments to 16 bits.
  void ExpectRounding(bool expected) { expects_rounding_ = expected; }
  // Whether, since the last call, a 16-bit argument was rounded.
  bool TakeRoundedArgument() { return std::exchange(rounded_argument_, false); }
  // Since the last call, the arguments of another dtype that were rounded to 16 bits, and those
  // that a 16-bit product or quotient took as they are.
  std::vector<NodeId> TakeConverted() { return std::exchange(converted_, {}); }
  std::vector<NodeId> TakeUnconverted() { return std::exchange(unconverted_, {}); }

  TypedNode Fail(std::string_view message);
  // Fails with "`spelling` `complaint`".
  TypedNode Refuse(std::string_view complaint);

  // Python numbers.
  TypedNode Bool(bool value);
  TypedNode Int(int64_t value);
  TypedNode Float(double value);
  // `node` is cast to what `dtype` is computed in.
  TypedNode Leaf(NodeId node, DType dtype, OperandKind kind);

  // A primitive that takes one or two numbers, with PyTorch's promotion.
  TypedNode Apply(Op op, std::initializer_list<TypedNode> args);
  TypedNode Where(TypedNode condition, TypedNode if_true, TypedNode if_false);
  TypedNode Cast(TypedNode value, DType dtype);
  // Gives `value` another dtype, and leaves any rounding to 16 bits for later.
  TypedNode Retyped(TypedNode value, DType dtype);
  // Rounds `value` to its dtype, as a store and a load would.
  TypedNode Settled(TypedNode value);
  // Converts an argument to the common dtype as eager does, which rounds a tensor of another dtype.
  TypedNode Converted(TypedNode value, DType dtype);
  // Makes `value` a Python number, as Tensor.item() does.
  TypedNode AsNumber(TypedNode value);
  // `value != 0`.
  TypedNode Truth(TypedNode value);
  // Adds a fault to an integer Python number where `dtype` cannot hold it.
  TypedNode Fitted(TypedNode value, DType dtype);
  TypedNode LookUp(const Scope::Tensor& tensor, std::span<const TypedNode> indices, bool clamp);
  // An index that is kept from 0 up to `size`, which is positive and has its dtype. Where it was
  // not in that range, `faults` gains one with `message`, unless that is empty.
  NodeId InRange(NodeId index, NodeId size, std::string_view message, NodeId& faults);
  // An index with `size` added where it is negative.
  NodeId Wrapped(NodeId index, NodeId size);
  // The faults of a value that is wrong where `condition` holds.
  NodeId Raise(NodeId condition, std::string_view message);

  // The dtype that `values` promote to, which with `as_float` is a float.
  DType CommonType(std::span<const TypedNode> values, bool as_float = false);
  // The union of two sets of faults.
  NodeId Join(NodeId faults, NodeId more) { return graph_.Apply(Op::kOr, {faults, more}); }
  NodeId NoFaults() { return graph_.Int(DType::kInt32, 0); }

 private:
  // These give the node of `value` converted to `dtype`. Only Rounded rounds it to 16 bits.
  NodeId Promoted(TypedNode value, DType dtype);
  NodeId Rounded(TypedNode value, DType dtype);
  bool IsExact(NodeId node, DType dtype) const;
  // Converts an argument of an operation that may return it as the result, and so rounds even a
  // Python number.
  TypedNode Selectable(TypedNode value, DType dtype);
  // Converts an argument of `op`, which is computed in `dtype`.
  TypedNode Operand(Op op, TypedNode value, bool is_last, DType dtype);
  NodeId Power(NodeId base, NodeId exponent);
  NodeId LogicalFaults(Op op, TypedNode a, TypedNode b);
  void CheckLiteralOverflow(Op op, std::span<const NodeId> args, NodeId result);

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
