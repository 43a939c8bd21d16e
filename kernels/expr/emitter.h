// Writes nodes of a Graph as straight-line C++, which needs kernels/device/scalar.cuh, or the
// parts of it that Includes names, and stands inside namespace kcd. Nothing that a user wrote is in
// it but numbers.

#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kernels/expr/graph.h"
#include "kernels/expr/pieces.h"

namespace kcd::expr {

struct EmitOptions {
  // The prefix of each local variable's name.
  std::string prefix = "v";
  // An expression for the struct that holds the captures (kernels/plan/captures.h).
  std::string captures = "captures";
  // The float32 nodes that may use an approximate form (docs/expressions.md has the error bounds).
  // Unset means none.
  std::function<bool(NodeId)> approximate;
  // Use forms of the float32 and integer operations that compile to no call and no stack. They are
  // as accurate, but longer.
  bool no_calls = false;
  // Call one copy of each long operation, to bound the time that compiling takes.
  bool outline = false;
  // Write all but short runs of nodes as calls (pieces.h), to bound the time that compiling takes.
  // No result changes.
  bool in_pieces = false;
  // Look-ups are ordinary loads. A compiler may move the read-only kind ahead of the wait for the
  // kernel that writes their tensor.
  bool coherent_loads = false;
  // For the GPU: the float32 products that go unrounded into a sum of the same scope, which eager
  // PyTorch's never do. The compiler then fuses these and no others, so the same nodes give the
  // same bits in every kernel. Unset means none.
  std::function<bool(NodeId)> fused;
};

// Stands for one C++ scope, and knows which nodes have a name in it. A copy serves an inner scope.
class Emitter {
 public:
  // `graph` must outlive it, and may grow.
  explicit Emitter(const Graph& graph, EmitOptions options = {})
      : graph_(&graph), options_(std::move(options)) {}

  // Says that `expression`, of the node's C type, is its value. It is pasted at each use, so it
  // should be a name, a member or an element. Every variable that is needed must be bound.
  void Bind(NodeId node, std::string expression);
  // Says that a node which is bound is the float32 product of two expressions.
  void NoteProduct(NodeId node, std::string left, std::string right);

  // One `const T name = …;` line, after `indent`, for each node that `wanted` needs and that has no
  // name yet. Throws std::logic_error if it meets a variable that is not bound. With
  // `in_pieces`, only the `wanted` are sure to have names afterwards, and no later sum fuses them.
  std::string Emit(std::span<const NodeId> wanted, std::string_view indent = "  ");
  // Emits what `roots` need that depends on no variable.
  std::string EmitUniform(std::span<const NodeId> roots, std::string_view indent = "  ");

  // The expression for a constant, a capture, or a node that was bound or emitted.
  std::string Ref(NodeId node) const;

  // The expression that computes a node from its arguments, which have names.
  std::string Compute(NodeId id) const;
  // The constant by which a node that may be approximate multiplies its first argument, if any.
  std::optional<double> ApproximateFactor(NodeId id) const;

 private:
  using Factors = std::pair<std::string, std::string>;

  bool HasName(NodeId node) const;
  // Gives each node a name, and returns the definitions in order.
  std::vector<Definition> Define(const std::set<NodeId>& nodes);
  // The nodes that Compute may name.
  std::vector<NodeId> Uses(NodeId id) const;
  // What to multiply, if the node is emitted as a float32 product.
  std::optional<Factors> FactorsOf(NodeId id) const;
  // The expression for a float32 sum or difference, which is an FMA if an argument may be fused.
  std::string FusedSum(const Node& node) const;

  const Graph* graph_;
  EmitOptions options_;
  std::unordered_map<NodeId, std::string> names_;
  // The factors of the products that were noted or emitted.
  std::unordered_map<NodeId, Factors> factors_;
};

// The #include line for an operation's function.
std::string IncludeLine(Op op);
// The #include lines for any code that is emitted from `graph`.
std::set<std::string> IncludeLines(const Graph& graph);
std::string Includes(const Graph& graph);

// The C++ type of a dtype, such as "float", "int64" or "BFloat16".
std::string_view CType(DType dtype);

// The name of a capture's field.
std::string CaptureName(NodeId node);

}  // namespace kcd::expr
