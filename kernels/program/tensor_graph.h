// A program as a graph of whole tensors.
//
// Elementwise work is the nodes of one expr::Graph, whose arguments broadcast as in PyTorch. Each
// variable of that graph is a tensor that comes about in another way: an input, an index map of
// other tensors, a fold, a scatter or a matrix product. Its Definition says which. Equal
// definitions are one variable, and a variable comes after all the nodes that it is made from.
//
// A size that is not a constant is at least 2 at every launch, so whether a dimension is broadcast
// or empty is known when planning.

#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/expr/graph.h"
#include "kernels/fused/body.h"

namespace kcd::program {

using expr::NodeId;
using Shape = std::vector<SymInt>;

// `size` as a Shape may hold it. It guards whether the size is 0, 1 or more.
SymInt Known(SymInt size);
// Whether the two are equal. A "yes" is guarded and a "no" is not, so callers must treat unequal
// sizes in a way that suits equal ones too.
bool Same(SymInt a, SymInt b);
bool Same(std::span<const SymInt> a, std::span<const SymInt> b);
bool IsEmpty(std::span<const SymInt> shape);
// For shapes that are known to broadcast.
Shape Broadcast(const Shape& a, const Shape& b);
// `shape` with size 1 in `dims`.
Shape Kept(Shape shape, std::span<const int> dims);
std::vector<int> AllDimensions(size_t rank);
// The Definition::layout of a tensor with no gaps whose dimensions lie in `order`, outermost first.
std::vector<SymInt> DenseLayout(const Shape& shape, std::span<const int> order);
// int32 if that holds every index up to `most`, and else int64. It guards the answer.
DType IndexType(SymInt most);

class TensorGraph;

// A node, broadcast to `shape`.
struct Array {
  TensorGraph* graph = nullptr;
  NodeId node = -1;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  DType dtype() const;
  Array With(NodeId other) const { return {graph, other, shape}; }
  // 0-d, and of this array's dtype.
  Array Constant(double value) const;
  Array As(DType dtype) const;
};

// The forms of a Definition.
struct Input {
  int number = 0;
};
struct Size {
  SymInt value;
};
// Counts from 0 along its one dimension.
struct Iota {};
// Takes elements of args[0]. Its coordinate in a dimension is the sum of that dimension's terms.
struct Indexed {
  struct Terms {
    SymInt start;
    // `step` times the result's coordinate in `dim`, unless that is -1.
    int dim = -1;
    SymInt step = 1;
    // The element of args[arg], which broadcasts to the result, unless that is -1.
    int arg = -1;
  };
  std::vector<Terms> dims;
};
// The elements of args[0], in their order.
struct Reshaped {};
// All of `args`, one after another along `dim`.
struct Joined {
  int dim = 0;
};
// Of args[0]. `dims` are in order, and do not have size 1 there. The result has size 1 in them,
// unless it is a scan.
struct Folded {
  expr::Fold kind;
  std::vector<int> dims;
  fused::Folded::Form form = fused::Folded::Form::kWhole;

  bool IsScan() const { return form != fused::Folded::Form::kWhole; }
};
// Starts as 0, and folds each element of args[0] into the place that `to` gives for it. It is a
// sum, or the maximum of int32s.
struct Scattered {
  expr::Fold kind;
  Indexed to;
};

// [batch, rows, columns], from args[0] and args[1], which are [batch, rows or columns, terms]. All
// three have one dtype of 16 bits, and no size is below 2 but the batch.
struct Multiplied {};

// Gives what `gradient`, that of `result`, passes to the definition's source number `i`.
using Rule = std::function<Array(const Array& gradient, const Array& result, size_t i)>;

struct Definition {
  std::variant<Input, Size, Iota, Indexed, Reshaped, Joined, Folded, Scattered, Multiplied> form;
  Shape shape;
  DType dtype = DType::kFloat32;
  std::vector<Array> args;
  // What `rule` passes gradients to. It is part of a definition's identity, and `rule` is not.
  std::vector<Array> sources;
  Rule rule;
  // Constant strides that put the dimensions in the order that memory should have. Empty, or a 0,
  // has no preference.
  std::vector<SymInt> layout;
  // It is computed once, into memory, since its users read each element several times.
  bool is_stored = false;
  // If not 0, it equals no other definition, and `grad` may stop at it.
  int leaf = 0;

  template <class Form>
  const Form* As() const {
    return std::get_if<Form>(&form);
  }
};

class TensorGraph {
 public:
  // `nodes` must outlive it, and have no variable.
  explicit TensorGraph(expr::Graph& nodes, bool scatters_must_repeat = false,
                       bool multiplies = false)
      : nodes_(nodes), scatters_must_repeat_(scatters_must_repeat), multiplies_(multiplies) {}
  TensorGraph(const TensorGraph&) = delete;
  TensorGraph& operator=(const TensorGraph&) = delete;

  expr::Graph& nodes() { return nodes_; }
  // Whether scattered floats must give the same sums in whatever order they arrive.
  bool scatters_must_repeat() const { return scatters_must_repeat_; }
  // Whether a matrix product may be Multiplied, and need not be a fold.
  bool multiplies() const { return multiplies_; }

  // `range` bounds the elements of an integer variable.
  Array Define(Definition definition, expr::Range range = {});
  // Null unless the node is a variable. The definition lasts as long as the graph.
  const Definition* DefinitionOf(NodeId node) const;
  bool IsProduct(NodeId node) const {
    return DefinitionOf(node) != nullptr && DefinitionOf(node)->As<Multiplied>() != nullptr;
  }
  // A 0-d int64.
  Array Integer(SymInt value);

  // The least shape that the node has.
  const Shape& ShapeOf(NodeId node) { return FactsOf(node).shape; }
  // As Definition::layout, with one for each of the array's dimensions.
  std::vector<SymInt> LayoutOf(const Array& array);
  // The array's dimensions, outermost first, as eager PyTorch would lay them out.
  std::vector<int> OrderOf(const Array& array);
  // The narrowest dtype that is known to hold the node's values.
  DType StoredType(NodeId node) { return FactsOf(node).stored_type; }

  // Says that an input holds the node's values, so that they need not be computed.
  void SetKnown(NodeId node, NodeId input) { inputs_[node] = input; }
  // The input of each such node.
  const std::map<NodeId, NodeId>& known() const { return inputs_; }

  // `roots` and the nodes that their values must be computed from, through definitions too, in
  // order. Empty ones are left out.
  std::vector<NodeId> Reachable(std::span<const NodeId> roots);

 private:
  struct Facts {
    Shape shape;
    std::vector<SymInt> layout;
    DType stored_type = DType::kFloat32;
  };

  const Facts& FactsOf(NodeId node);
  Facts Derive(NodeId id) const;

  expr::Graph& nodes_;
  bool scatters_must_repeat_;
  bool multiplies_;
  // By the variables' numbers.
  std::deque<Definition> definitions_;
  std::map<std::vector<int64_t>, NodeId> known_;
  std::map<NodeId, NodeId> inputs_;
  std::deque<Facts> facts_;
};

// Elementwise operations, whose arguments have one dtype and are known to broadcast.
Array Apply(expr::Op op, const Array& a);
Array Apply(expr::Op op, const Array& a, const Array& b);
Array Where(const Array& condition, const Array& if_true, const Array& if_false);
inline Array operator+(const Array& a, const Array& b) { return Apply(expr::Op::kAdd, a, b); }
inline Array operator-(const Array& a, const Array& b) { return Apply(expr::Op::kSub, a, b); }
inline Array operator*(const Array& a, const Array& b) { return Apply(expr::Op::kMul, a, b); }
inline Array operator/(const Array& a, const Array& b) { return Apply(expr::Op::kDiv, a, b); }
inline Array Equal(const Array& a, const Array& b) { return Apply(expr::Op::kEq, a, b); }

}  // namespace kcd::program
