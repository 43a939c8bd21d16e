// The form that expressions take between the type checker and the emitter: pure, typed dataflow.
//
// A Graph only grows. Equal nodes are one node, and a node's arguments come before it, so a loop
// over ids visits them in topological order. Any node may be evaluated anywhere, whether or not its
// result is then selected. One thread at a time may use a Graph.

#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "kernels/expr/ops.h"
#include "kernels/expr/range.h"

namespace kcd::expr {

using NodeId = int32_t;

// A set of variables, one bit each. Those numbered 63 and up share the last bit.
using VariableSet = uint64_t;
constexpr VariableSet VariableBit(int variable) {
  return VariableSet{1} << (variable < 63 ? variable : 63);
}

struct Node {
  Op op = Op::kConstant;
  // The dtype also decides the node's type in generated code.
  DType dtype = DType::kBool;
  std::array<NodeId, 3> arg = {-1, -1, -1};
  // A kVariable's number, a kScalar's index, or the index of the tensor that a leaf describes.
  int operand = 0;
  // For kSize and kStride.
  int dim = 0;
  // For kConstant.
  Number value;

  Range range;
  VariableSet depends_on = 0;

  std::span<const NodeId> args() const { return std::span(arg).first(Info(op).arity); }
};

// The builders fold constants and apply identities that change no result, so they may return a node
// of another operation than the one asked for, though always of the dtype asked for. An int64
// operation whose arguments and result fit 32 bits becomes a cast of an int32 one.
class Graph {
 public:
  // Adding a node invalidates the reference.
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  NodeId size() const { return static_cast<NodeId>(nodes_.size()); }

  // `value` is wrapped or rounded to `dtype`, which may be any.
  NodeId Int(DType dtype, int64_t value);
  NodeId Float(DType dtype, double value);
  NodeId Bool(bool value) { return Int(DType::kBool, value ? 1 : 0); }

  // A value that the kernel supplies. The caller numbers them, from 0.
  NodeId Variable(int number, DType dtype, Range range = {});
  // A leaf that reaches the kernel as a parameter: `op` is kScalar, kAddress, kSize or kStride.
  NodeId Capture(Op op, DType dtype, int operand, int dim = 0, Range range = {});

  NodeId Cast(DType dtype, NodeId value);
  // Any operation but a leaf or a cast. Nothing is promoted: arguments that ops.h does not allow
  // are the caller's bug, and throw std::logic_error.
  NodeId Apply(Op op, std::span<const NodeId> args);
  NodeId Apply(Op op, std::initializer_list<NodeId> args) {
    return Apply(op, std::span(args.begin(), args.size()));
  }

  // A node of any graph, built in this one. `own` gives each of its arguments here.
  NodeId Copy(Node node, const std::function<NodeId(NodeId)>& own);

  // `roots` built again, and so folded again, with each key of `replacements` replaced by its
  // value, which has the same dtype.
  std::vector<NodeId> Substitute(std::span<const NodeId> roots,
                                 const std::map<NodeId, NodeId>& replacements);

  // `roots` and all that they are computed from, in topological order. It does not look behind a
  // node that `is_known`.
  std::vector<NodeId> Reachable(std::span<const NodeId> roots,
                                const std::function<bool(NodeId)>& is_known = {}) const;

  // The value of a constant, as a double.
  std::optional<double> ConstantValue(NodeId id) const;
  // Whether it is the constant 0, 0.0, -0.0 or false.
  bool IsZero(NodeId id) const { return ConstantValue(id) == 0.0; }

 private:
  using Key = std::array<int64_t, 6>;
  struct KeyHash {
    size_t operator()(const Key& key) const;
  };

  NodeId Constant(DType dtype, Number value);
  // Fills in the node's range and dependence, and adds it unless it is there or is a constant.
  NodeId Finish(Node node);
  NodeId Intern(const Node& node);

  std::vector<Node> nodes_;
  std::unordered_map<Key, NodeId, KeyHash> ids_;
};

}  // namespace kcd::expr
