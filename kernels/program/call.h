// How a function of whole tensors is declared, and what it sees of one call.

#pragma once

#include <deque>
#include <functional>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kernels/expr/eager_builder.h"
#include "kernels/program/tensor_graph.h"

namespace kcd::program {

using expr::TypedNode;

// What an argument must be. Dimensions are those of the first parameter, and may count from the
// end. Where several are taken, so is one without brackets.
enum class Takes : uint8_t {
  kTensor,
  kTensors,
  // A value that may stay a Python number.
  kNumber,
  kDim,
  // A place among the dimensions, which may be after the last.
  kNewDim,
  // Each at most once.
  kDims,
  // Made of literals and sizes, and so known when planning.
  kInteger,
  kIntegers,
  kWord,
};

struct Parameter {
  std::string_view name;
  Takes takes;
};

class Call;

struct Function {
  expr::TensorRole role;
  std::vector<Parameter> parameters;
  size_t required = 0;
  // An error is what follows the function's name in the message.
  std::function<absl::StatusOr<TypedNode>(Call&)> body;
};

using FunctionTable = std::map<std::string_view, Function>;

// The parts of the table, one from each file.
void AddViews(FunctionTable& table);
void AddReductions(FunctionTable& table);
void AddLayers(FunctionTable& table);
void AddWindows(FunctionTable& table);
void AddProducts(FunctionTable& table);

// What all the calls of one program share.
struct Context {
  TensorGraph& graph;
  bool clamp_indices = false;
  // By TypedNode::shape.
  std::deque<Shape> shapes = {Shape()};
  // What each call of `known` says, by its place in the code: a node, and the input that holds it.
  // Code is evaluated again as its roundings are chosen, and only the last time counts.
  std::map<size_t, std::pair<NodeId, NodeId>> known;

  Array ArrayOf(const TypedNode& value) const { return {&graph, value.node, shapes[value.shape]}; }
  int NumberOf(const Shape& shape);
};

class Call {
 public:
  Call(Context& context, expr::EagerBuilder& builder) : context_(context), builder_(builder) {}

  // Checks and takes one argument for each of the function's parameters.
  absl::Status Read(const Function& function, std::span<const expr::Argument> args);

  expr::EagerBuilder& builder() { return builder_; }
  Context& context() { return context_; }
  TensorGraph& graph() { return context_.graph; }

  // The arguments, by their parameters' names. One that is `None` or left out has no items.
  bool Has(std::string_view name) const { return given_.contains(name); }
  const std::vector<TypedNode>& Values(std::string_view name) const { return Find(name).values; }
  const TypedNode& Value(std::string_view name) const { return Values(name).at(0); }
  const std::vector<int>& Dims(std::string_view name) const { return Find(name).dims; }
  int Dim(std::string_view name) const { return Has(name) ? Dims(name).at(0) : 0; }
  const Shape& Integers(std::string_view name) const { return Find(name).integers; }
  SymInt Integer(std::string_view name, SymInt otherwise = 0) const {
    return Has(name) ? Integers(name).at(0) : otherwise;
  }
  bool Flag(std::string_view name) const { return static_cast<bool>(Integer(name) != 0); }
  std::string_view Word(std::string_view name) const { return Find(name).word; }

  Array ArrayOf(const TypedNode& value) const { return context_.ArrayOf(value); }
  Array FaultsOf(const TypedNode& value) const { return ArrayOf(value).With(value.faults); }
  // The parameter `input`.
  Array Input() const { return ArrayOf(Value("input")); }

  // A tensor of `dtype`, whose node is `array`. `faults` broadcast to it.
  TypedNode Result(const Array& array, DType dtype, NodeId faults);
  // For a result that any of these faults may reach: all of them together, 0-d.
  NodeId AnyFault(const Array& faults);
  // What an index map makes of a value, and of its faults.
  TypedNode Moved(const TypedNode& value, const std::function<Array(const Array&)>& map);
  // For a function with the parameters `dim` and `keepdim`: the dimensions that it reduces, in
  // order, and its result, given one that has size 1 in those.
  std::vector<int> ReducedDims() const;
  TypedNode Reduced(const TypedNode& kept);
  // An integer tensor's elements, kept within a dimension of `size`. `faults` gains those that
  // were not, and the tensor's own. `what` names the dimension.
  absl::StatusOr<Array> Indices(const TypedNode& index, SymInt size, bool wraps,
                                std::string_view what, NodeId& faults);

 private:
  struct Given {
    std::vector<TypedNode> values;
    std::vector<int> dims;
    Shape integers;
    std::string_view word;
  };

  const Given& Find(std::string_view name) const;
  absl::Status Read(const Parameter& parameter, const expr::Argument& arg, int rank, Given& given);

  Context& context_;
  expr::EagerBuilder& builder_;
  std::map<std::string_view, Given> given_;
};

// Fails for a shape that has a negative size, or too many dimensions or elements.
absl::Status CheckShape(const Shape& shape);
// Fails if the shapes do not broadcast, and else guards that they do.
absl::StatusOr<Shape> CheckedBroadcast(const Shape& a, const Shape& b);
// Such as "[4, 16]", for the example.
std::string Text(const Shape& shape);

// `table[indices]`, which index its first dimensions.
absl::StatusOr<TypedNode> LookUp(Call& call, std::string_view name, const TypedNode& table,
                                 std::span<const TypedNode> indices);

}  // namespace kcd::program
