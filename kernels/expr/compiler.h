// Checks the types of parsed programs, and adds what they compute to a Graph.
//
//   Graph graph;
//   Scope scope;
//   scope.variables.push_back({"q_idx", graph.Variable(0, DType::kInt32, {0, n}), DType::kInt64});
//   Compiler compiler(graph, scope);
//   KCD_ASSIGN_OR_RETURN(Program program, Parse({"attention.mask_mod", text}));
//   KCD_ASSIGN_OR_RETURN(Value mask, compiler.CompileExpression(program));

#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/expr/graph.h"
#include "kernels/expr/syntax.h"
#include "kernels/expr/value.h"

namespace kcd::expr {

// What a look-up may assume of its tensor. The plan must guard it.
struct TableLayout {
  // It has no element, so every look-up faults and nothing is loaded.
  bool empty = false;
  // Every size, and the offset of every element, fits an int32.
  bool small = false;
};

// The primitive reductions. kAny and kAll are bitwise. From kMax on, a row must not be empty.
enum class Fold : uint8_t { kSum, kProd, kAny, kAll, kMax, kMin, kArgMax, kArgMin };

// The names that programs can use. An assignment hides one from then on.
struct Scope {
  struct Variable {
    std::string name;
    NodeId node = -1;
    // What it means to the user. The node is cast to this, so it may be narrower.
    DType dtype = DType::kInt64;
  };
  struct Tensor {
    std::string name;
    // For Node::operand.
    int operand = 0;
    DType dtype = DType::kFloat32;
    int rank = 0;
    // What its bare name stands for. Without this, a 0-d tensor is loaded and any other must be
    // indexed.
    std::optional<NodeId> element;
    // Called only if it is looked up. Unset means TableLayout{}.
    std::function<TableLayout()> layout;
  };
  struct Scalar {
    std::string name;
    int operand = 0;
    DType dtype = DType::kFloat32;
  };
  struct Reducer {
    // Gives a variable for the result, which is int64 for a position and else as its input.
    std::function<NodeId(Fold, NodeId input)> fold;
    // Makes an empty row an error.
    std::function<void()> require_elements;
    // If set, it makes it an error that `input` is broadcast along a reduced dimension.
    std::function<absl::Status(std::string_view function, NodeId input)> forbid_repeats;
    // The int64 length of a row.
    NodeId count = -1;
    // Whether each dimension is reduced.
    std::vector<bool> dims;
  };

  std::vector<Variable> variables;
  std::vector<Tensor> tensors;
  std::vector<Scalar> scalars;
  // The integer nodes that `index(d)` gives. Unset where that function has no meaning.
  std::optional<std::vector<NodeId>> coordinates;
  // Unset where nothing can be reduced.
  std::optional<Reducer> reducer;
  // As CompileKernelRequest.clamp_indices.
  bool clamp_indices = false;
};

// The programs of one Compiler share their nodes and their numbering of faults, but not the names
// that they assign. Errors are INVALID_ARGUMENT, from Source::Error.
class Compiler {
 public:
  using Assignments = std::map<std::string, Value, std::less<>>;

  // Both must outlive it. `scope` may change between programs.
  Compiler(Graph& graph, const Scope& scope) : graph_(graph), scope_(scope) {}

  // For a program that must end in a bare expression.
  absl::StatusOr<Value> CompileExpression(const Program& program);
  // For a program that must be assignments alone. Gives each name's last value. `outputs` are
  // the names that will be stored, and so rounded, which their other uses must then see.
  absl::StatusOr<Assignments> CompileAssignments(const Program& program,
                                                 std::span<const std::string> outputs);

  // At most 31. A kernel reports a Value::faults that is not 0 by storing __ffs of it.
  const std::vector<Fault>& faults() const { return faults_; }

 private:
  Graph& graph_;
  const Scope& scope_;
  std::vector<Fault> faults_;
};

// What to store of `value` in a tensor of `dtype`, before the store's own rounding to a narrow
// float. A float that a fault reaches is NaN, so that it cannot pass for a result.
NodeId Stored(Graph& graph, const Value& value, DType dtype);

}  // namespace kcd::expr
