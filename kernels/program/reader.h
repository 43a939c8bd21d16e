// Checks a program's code, and adds what it computes to a TensorGraph.

#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "kcd/v1/request.pb.h"
#include "kernels/expr/compiler.h"
#include "kernels/plan/plan_builder.h"
#include "kernels/program/tensor_graph.h"

namespace kcd::program {

struct Output {
  std::string name;
  expr::TypedNode value;
  Shape shape;
};

struct Computation {
  // The variable of each input.
  std::vector<NodeId> inputs;
  // In the request's order.
  std::vector<Output> outputs;
  std::vector<expr::Fault> faults;
};

// Of `inputs` it reads the names, dtypes, sizes and strides, which may be constants. An Input's
// number is its place among them. Errors are INVALID_ARGUMENT, with the place and the cure.
absl::StatusOr<Computation> ReadProgram(const v1::CompileKernelRequest& request,
                                        std::span<const PlanTensor> inputs,
                                        std::vector<expr::Scope::Scalar> scalars,
                                        TensorGraph& graph);

}  // namespace kcd::program
