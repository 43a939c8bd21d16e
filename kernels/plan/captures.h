// Joins the expression language to a launch plan: the operands that code can name, the parameters
// through which they reach the kernel, and the faults that it can report.

#pragma once

#include <span>
#include <vector>

#include "kernels/expr/compiler.h"
#include "kernels/plan/parameter_struct.h"
#include "kernels/plan/plan_builder.h"

namespace kcd {

class Captures {
 public:
  // The plan gets the guards that look-ups rely on as they compile.
  explicit Captures(PlanBuilder& plan) : plan_(plan) {}

  // Each adds the operand to `scope`. The reference lasts until the next tensor is added.
  expr::Scope::Tensor& Add(const PlanTensor& tensor, expr::Scope& scope);
  void Add(const PlanScalar& scalar, expr::Scope& scope);

  // Leaves for the planner's own use: a tensor's address, and a value of the plan that is not
  // negative and that `dtype`, which is int32 or int64, holds at every launch.
  expr::NodeId Address(expr::Graph& graph, const PlanTensor& tensor);
  expr::NodeId Integer(expr::Graph& graph, SymInt value, DType dtype);

  // What an integer scalar's leaf is at launch. Nothing may be decided by it.
  SymInt ValueOf(const expr::Node& scalar) const;

  // Adds to `parameter` a member for each capture that `roots` are computed from, under the name
  // that an Emitter uses, unless it has one. EmitOptions::captures must then name that struct.
  void AddMembers(const expr::Graph& graph, std::span<const expr::NodeId> roots,
                  ParameterStruct& parameter) const;

  // Makes `faults` the plan's first faults, so that a kernel reports a set of fault bits by storing
  // its __ffs.
  void AddFaults(std::span<const expr::Fault> faults) const;

 private:
  PlanBuilder& plan_;
  std::vector<PlanTensor> tensors_;
  std::vector<PlanScalar> scalars_;
  // The Node::operand of each is its place here, plus kMaxOperands.
  std::vector<PlanTensor> addresses_;
  std::vector<SymInt> integers_;
};

// The offset, in elements, of the last element of a tensor that is not empty.
SymInt LastOffset(const PlanTensor& tensor);

}  // namespace kcd
