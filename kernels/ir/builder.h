// Writes a kernel's statements in order, and moves what does not change out of loops.

#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "kernels/ir/kernel.h"
#include "kernels/ir/value.h"

namespace kcd::ir {

using Values = std::vector<Value>;

// A buffer of the kernel that is being built.
class Array {
 public:
  Array() = default;
  Array(expr::Graph& graph, int buffer) : graph_(&graph), buffer_(buffer) {}

  Place operator[](Value index) const { return {buffer_, index.id(), Zero()}; }
  Place At(Value index, Value displacement) const {
    return {buffer_, index.id(), displacement.id()};
  }
  Place First() const { return {buffer_, Zero(), Zero()}; }

 private:
  NodeId Zero() const { return graph_->Int(DType::kInt32, 0); }

  expr::Graph* graph_ = nullptr;
  int buffer_ = -1;
};

// The functions that it is given are called at once, to write the statements of a block. Values and
// arrays point into the builder, so it cannot move.
class Builder {
 public:
  using Writer = std::function<void()>;
  using Trip = std::function<void(Value counter)>;

  // `index_type` is int32 or int64, and holds every count and offset.
  Builder(Captures captures, DType index_type);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  // For its grid and its other settings.
  Kernel& kernel() { return kernel_; }
  // `tail_bytes` is the size of the shared memory that SharedTail gives.
  Kernel Finish(SymInt tail_bytes = 0);

  // Values.

  Value Int(int64_t value, DType dtype = DType::kInt32);
  Value True() { return Int(1, DType::kBool); }
  // A value of the plan that is not negative.
  Value Integer(SymInt value, DType dtype);
  Value Index(SymInt value) { return Integer(value, index_type_); }
  // `kernel().threads` must be set.
  Value Thread();
  Value BlockIndex();
  Value Part();
  // `n / divisor`, where neither is negative. The result means nothing for a divisor of 0.
  Value Divide(Value n, SymInt divisor);
  // The digits of `n`, least first. The last takes all that is left, whatever its radix.
  Values Unravel(Value n, std::span<const SymInt> radixes);
  // The sum of each coordinate times its stride.
  Value Offset(std::span<const Value> coordinates, std::span<const SymInt> strides);
  // Lets a float32 operation take its approximate form.
  Value Approximate(Value value);
  // Builds nodes of another graph in this one, down to those for which `known` has a value. That
  // must include every variable. `approximate` is indexed by that graph's nodes, or is empty.
  Values Import(const expr::Graph& graph, std::span<const NodeId> roots,
                const std::function<std::optional<Value>(NodeId)>& known,
                const std::vector<bool>& approximate);

  // Buffers.

  Array Private(DType dtype, int count, bool zeroed = false);
  // It starts as 0.
  Array Packed(DType dtype, int count);
  // Gives the offset of new shared memory. Several arrays may lie there.
  int ReserveShared(int bytes);
  Array SharedAt(DType dtype, int offset);
  Array Shared(DType dtype, int count) {
    return SharedAt(dtype, ReserveShared(count * SizeOf(dtype)));
  }
  // Starts after all that is reserved, and has a size that only a launch knows.
  Array SharedTail(DType dtype);
  Array Global(DType dtype, const v1::Address& address);

  // Statements.

  Value Read(Place from);
  // Casts the value to the buffer's dtype.
  void Write(Place to, Value value);
  void Move(Place to, Place from, int count, Move::Kind kind = Move::Kind::kPlain);
  void Map(expr::Op op, Value count, std::vector<Place> operands);
  void Call(Intrinsic intrinsic, std::vector<Place> places = {}, const Values& args = {});
  // For one of the pure intrinsics. Equal calls give one value.
  Value Pure(Intrinsic intrinsic, DType dtype, const Values& args = {}, expr::Range range = {});
  // For kShuffle and kShuffleXor.
  Value Shuffle(Intrinsic intrinsic, Value value, Value lane);
  // `start` is not negative, and `step` is positive.
  void For(Loop::Kind kind, Value start, Value end, Value step, const Trip& trip);
  void For(Loop::Kind kind, Value end, const Trip& trip);
  void Unrolled(int count, const Trip& trip) { For(Loop::Kind::kUnrolled, Int(count), trip); }
  void If(Value condition, const Writer& then, const Writer& otherwise = {});

 private:
  struct Scope {
    Block statements;
    bool is_loop = false;
    // The nodes that its statements use, whose invariant parts have been moved out.
    std::set<NodeId> used;
    std::map<std::vector<int>, Value> pure_calls;
  };

  size_t Innermost() const { return scopes_.size() - 1; }
  Value NewVariable(DType dtype, size_t scope, expr::Range range = {});
  // The innermost scope that defines a variable of the node.
  size_t DepthOf(NodeId node);
  // The scope that computes a value of this depth: outside every loop that does not change it.
  size_t HomeOf(size_t depth) const;
  // Prepares for a statement of `scope` to use the nodes.
  void Use(std::vector<NodeId> nodes, size_t scope);
  void Append(Statement statement, std::vector<NodeId> nodes, std::span<const Place> places = {});
  Block Nested(bool is_loop, const Writer& write);
  Array AddBuffer(Buffer buffer);

  Kernel kernel_;
  expr::Graph& graph_ = kernel_.graph;
  DType index_type_;
  // Those that are open, outermost first.
  std::vector<Scope> scopes_{1};
  // By node, and by the number of a variable.
  std::vector<size_t> depths_;
  std::vector<size_t> variable_depths_;
  int shared_bytes_ = 0;
  std::vector<int> tails_;
};

}  // namespace kcd::ir
