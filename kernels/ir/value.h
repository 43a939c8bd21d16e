// A node of a kernel's graph, with operators, so that a schedule reads like the code that it makes.

#pragma once

#include <cstdint>

#include "kernels/expr/graph.h"

namespace kcd::ir {

// Where two integers differ in width, the narrower is widened. Other operands have one dtype.
class Value {
 public:
  Value() = default;
  Value(expr::Graph& graph, expr::NodeId id) : graph_(&graph), id_(id) {}

  expr::NodeId id() const { return id_; }
  DType dtype() const { return (*graph_)[id_].dtype; }
  // Whether it is known to be 0 or false.
  bool IsZero() const { return graph_->IsZero(id_); }

  // Constants of this value's dtype.
  Value Int(int64_t value) const { return {*graph_, graph_->Int(dtype(), value)}; }
  Value Float(double value) const { return {*graph_, graph_->Float(dtype(), value)}; }
  Value As(DType dtype) const { return {*graph_, graph_->Cast(dtype, id_)}; }

  friend Value Apply(expr::Op op, Value a) { return {*a.graph_, a.graph_->Apply(op, {a.id_})}; }
  friend Value Apply(expr::Op op, Value a, Value b) {
    const DType dtype = SizeOf(a.dtype()) < SizeOf(b.dtype()) ? b.dtype() : a.dtype();
    return {*a.graph_, a.graph_->Apply(op, {a.As(dtype).id_, b.As(dtype).id_})};
  }
  friend Value Select(Value condition, Value a, Value b) {
    return {*a.graph_, a.graph_->Apply(expr::Op::kSelect, {condition.id_, a.id_, b.id_})};
  }
  friend Value operator!(Value a) { return Apply(expr::Op::kNot, a); }

#define KCD_BINARY(name, op)                                      \
  friend Value name(Value a, Value b) { return Apply(op, a, b); } \
  friend Value name(Value a, int64_t b) { return name(a, a.Int(b)); }
  KCD_BINARY(operator+, expr::Op::kAdd)
  KCD_BINARY(operator-, expr::Op::kSub)
  KCD_BINARY(operator*, expr::Op::kMul)
  // Integers floor. Builder::Divide is quicker, unless the divisor is a constant power of two.
  KCD_BINARY(operator/, IsFloat(a.dtype()) ? expr::Op::kDiv : expr::Op::kFloorDiv)
  KCD_BINARY(operator%, expr::Op::kMod)
  KCD_BINARY(operator&, expr::Op::kAnd)
  KCD_BINARY(operator|, expr::Op::kOr)
  KCD_BINARY(operator==, expr::Op::kEq)
  KCD_BINARY(operator!=, expr::Op::kNe)
  KCD_BINARY(operator<, expr::Op::kLt)
  KCD_BINARY(operator<=, expr::Op::kLe)
  KCD_BINARY(Min, expr::Op::kMin)
  KCD_BINARY(Max, expr::Op::kMax)
#undef KCD_BINARY

 private:
  expr::Graph* graph_ = nullptr;
  expr::NodeId id_ = -1;
};

}  // namespace kcd::ir
