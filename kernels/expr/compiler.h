// Checks the types of parsed programs, and adds what they compute to a Graph.
//
//   Graph graph;
//   Scope scope;
//   scope.variables.push_back({"q_idx", graph.Variable(0, DType::kInt32, {0, n}), DType::kInt64});
//   Compiler compiler(graph, scope);
//   KCD_ASSIGN_OR_RETURN(Program program, Parse({"attention.mask_mod", text}));
//   KCD_ASSIGN_OR_RETURN(TypedNode mask, compiler.CompileExpression(program));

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
#include "kernels/expr/typed_node.h"

namespace kcd::expr {

// What a look-up may assume of its tensor. The plan must guard it.
struct TableLayout {
  // The tensor has no element, so every look-up faults and nothing is loaded.
  bool empty = false;
  // Every size, and the offset of every element, fits an int32.
  bool small = false;
};

class EagerBuilder;

// What a function of whole tensors does, as far as the rounding of 16-bit values depends on it.
enum class TensorRole : uint8_t {
  kComputes,
  kMoves,
  kSums,
  // It reads a shape, and no element.
  kMeasures,
  // It gives a gradient of its first argument, which is rounded as if it were an output.
  kDifferentiates,
};

// Gives each value a shape of its own (TypedNode::shape), and defines the functions of whole
// tensors. Its methods report errors through `builder`. Given the same arguments again, they must
// return the same nodes.
class TensorScope {
 public:
  virtual ~TensorScope() = default;

  virtual std::span<const std::string> FunctionNames() const = 0;
  // Nothing, if this scope has no such function.
  virtual std::optional<TensorRole> RoleOf(std::string_view function) const = 0;
  virtual TypedNode Call(EagerBuilder& builder, std::string_view function,
                         std::span<const Argument> args) = 0;
  virtual TypedNode LookUp(EagerBuilder& builder, std::string_view name, const TypedNode& table,
                           std::span<const TypedNode> indices) = 0;
  // The shape of an elementwise operation's result.
  virtual int Broadcast(EagerBuilder& builder, std::span<const TypedNode> operands) = 0;
};

// The names that programs can use. An assignment hides one from then on.
struct Scope {
  struct Variable {
    std::string name;
    NodeId node = -1;
    // The dtype that the user's code sees. The node is cast to it, and so may be narrower.
    DType dtype = DType::kInt64;
  };
  struct Tensor {
    std::string name;
    // The Node::operand of the leaves that describe this tensor.
    int operand = 0;
    DType dtype = DType::kFloat32;
    int rank = 0;
    // The node that the tensor's bare name stands for. Without one, a 0-d tensor is loaded and any
    // other must be indexed.
    std::optional<NodeId> element;
    // Called only if the tensor is looked up. Unset means TableLayout{}.
    std::function<TableLayout()> layout;
    // As TypedNode::shape.
    int shape = 0;
  };
  struct Scalar {
    std::string name;
    int operand = 0;
    DType dtype = DType::kFloat32;
  };
  struct Reducer {
    // Gives a variable for a fold's result. A position is an int64, and any other result has the
    // input's dtype.
    std::function<NodeId(Fold, NodeId input)> fold;
    // Makes an empty row an error.
    std::function<void()> require_elements;
    // If set, this fails where `input` is broadcast along a reduced dimension.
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
  // Unset for a kind of kernel that cannot reduce.
  std::optional<Reducer> reducer;
  // Null unless the code is that of a `program` request.
  TensorScope* whole_tensors = nullptr;
  // As CompileKernelRequest.clamp_indices.
  bool clamp_indices = false;
};

// The programs of one Compiler share their nodes and their numbering of faults, but not the names
// that they assign. Errors are INVALID_ARGUMENT, from Source::Error.
class Compiler {
 public:
  using Assignments = std::map<std::string, TypedNode, std::less<>>;

  // `graph` and `scope` must outlive the compiler. `scope` may change between programs.
  Compiler(Graph& graph, const Scope& scope) : graph_(graph), scope_(scope) {}

  // For a program that must end in a bare expression.
  absl::StatusOr<TypedNode> CompileExpression(const Program& program);
  // For a program that must be assignments alone. Gives each name's last value. `outputs` are
  // the names that will be stored, and so rounded, which their other uses must then see.
  absl::StatusOr<Assignments> CompileAssignments(const Program& program,
                                                 std::span<const std::string> outputs);

  // The faults of all programs so far, at most 31. A kernel reports a TypedNode::faults that is not
  // 0 by storing its __ffs.
  const std::vector<Fault>& faults() const { return faults_; }

 private:
  Graph& graph_;
  const Scope& scope_;
  std::vector<Fault> faults_;
};

// What to store of `value` in a tensor of `dtype`, before the store's own rounding to a narrow
// float. A float that a fault reaches is NaN, so that it cannot pass for a result.
NodeId Stored(Graph& graph, const TypedNode& value, DType dtype);

}  // namespace kcd::expr
