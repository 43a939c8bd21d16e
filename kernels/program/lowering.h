// Turns part of a TensorGraph into the scalar code and the streams of one kernel.

#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <variant>
#include <vector>

#include "kernels/fused/problem.h"
#include "kernels/program/panels.h"

namespace kcd::program {

// The nodes that are in memory: inputs, most folds, scatters, and those that are stored. Any other
// is computed wherever it is used.
using Buffers = std::map<NodeId, PlanTensor>;

// A tensor that a kernel writes.
struct Write {
  expr::TypedNode value;
  Shape shape;
  const PlanTensor* destination = nullptr;
  // The node whose buffer that is, or -1 for an output of the program.
  NodeId stored = -1;
  // It has an element for each row, and not for each element of the kernel's shape.
  bool reduced = false;
  // If not, only the kernel's later writes use it, and it never reaches memory.
  bool is_kept = true;

  // Whether it goes to an output, which may also serve as a buffer.
  bool IsOutput() const { return !destination->in_workspace; }
};

// The partial sums that one kernel leaves of another's fold. They have the layout of the fold's own
// buffer, and follow each other.
struct Parts {
  SymInt count;
  SymInt byte_offset;
};

// What one kernel does. The shapes of its folds' arguments differ from `shape` only in dimensions
// of size 1, and those of its writes have as many elements as `shape`, or as it has rows.
struct Work {
  Shape shape;
  // Those that its folds run over.
  std::vector<int> dims;
  // In order.
  std::vector<NodeId> folds;
  std::vector<Write> writes;
  // Sums over some of the kept dimensions, all the same, of which it leaves Parts.
  std::vector<NodeId> column_sums;
  // If not empty, what each of its folds adds up in place of its argument. Every frame then has one
  // reduced axis, which counts the parts.
  std::map<NodeId, Parts> parts;
  // The matrix products that it computes, each with whether it also fills that one's buffer.
  std::map<NodeId, bool> products;
};

// Asks for a variable to be computed once, into a buffer.
struct Store {
  NodeId variable = -1;
};
// Says that the work does not suit one kernel, in any frame.
struct Misfit {};
// What must change before a frame can be lowered.
using Need = std::variant<Split, Cut, Store, Misfit>;

class Lowering {
 public:
  // All but `captures`, which has the program's scalars, must outlive it.
  Lowering(TensorGraph& graph, const Buffers& buffers, const Work& work, Captures captures);

  // Adds the work within `frame`, whose axes are those of any frame before it. After a Need, the
  // lowering is of no more use.
  std::optional<Need> Add(const Frame& frame);
  // Where an operand of a product lies, if it is a strided view of a buffer. It is for a lowering
  // whose work has that operand's shape, and is then of no more use.
  std::optional<PlanTensor> MemoryViewedBy(const Array& operand);
  // Call it once, after at least one frame. If the work has products and the problem has none, no
  // kernel can do it.
  fused::Problem& Finish();

  // The buffers that other kernels must have written, and the inputs.
  const std::set<NodeId>& reads() const { return reads_; }
  // At how many positions in the last frame each of the other variables was computed.
  const std::map<NodeId, int>& copies() const { return copies_; }
  size_t streams() const { return problem_.body.streams.size() + read_.size(); }
  // A measure of the time taken so far.
  size_t effort() const { return effort_; }

 private:
  struct Access {
    // Null for a coordinate.
    const PlanTensor* buffer;
    Index index;
    NodeId node;
  };

  void AddWrite(const Write& write);
  void AddFold(NodeId variable);
  void AddColumnSum(NodeId variable);
  // The position in a shape like the work's that the frame has.
  Position PositionIn(const Shape& shape) const;
  fused::Stream& AddOutput(const PlanTensor& tensor, const Index& offset, fused::Stream::Role role,
                           NodeId node);

  // Each gives a node of the kernel's graph, which means nothing once there is a Need.
  NodeId Lower(NodeId root, const Position& at);
  NodeId Operation(NodeId id, const std::function<NodeId(NodeId)>& lower);
  NodeId LowerTensor(NodeId node, const Position& at);
  NodeId Expand(NodeId node, const Position& at);
  // The position in a tensor of `shape` that `form` gives for `at`.
  Position Picked(const Indexed& form, std::span<const Array> args, const Shape& shape,
                  const Position& at);
  NodeId LowerProduct(NodeId variable, const Position& at);
  NodeId LowerShortFold(const Definition& definition, const Position& at);
  NodeId LowerJoined(NodeId variable, const Position& at);
  NodeId Read(const PlanTensor& buffer, const Position& at);
  NodeId StreamOf(const PlanTensor* buffer, const Index& index, DType dtype);
  NodeId NodeOf(const Index& index, DType dtype);

  Index Zero() const { return Index::Constant(0, frame_.sizes.size()); }
  // `total += index * factor`, where the result is at most `most`.
  void Accumulate(Index& total, const Index& index, SymInt factor, SymInt most);
  Index OffsetIn(const PlanTensor& tensor, const Position& at);
  // The same elements of a tensor of another shape. `memory` is where that tensor is, if known.
  Position Reshaped(const Position& at, const Shape& from, const Shape& to,
                    const PlanTensor* memory = nullptr);
  void Unravel(Index index, std::span<const int> dims, const Shape& shape, const PlanTensor* memory,
               Position& at);
  const PlanTensor* MemoryOf(const Array& array) const;
  // `tensor` as the frame sees it at `offset`.
  const PlanTensor& View(const PlanTensor& tensor, const Index& offset);
  NodeId Fail(Need need, DType dtype);

  TensorGraph& graph_;
  const Buffers& buffers_;
  const Work& work_;
  fused::Problem problem_;
  expr::Graph& nodes_ = problem_.body.graph;

  Frame frame_;
  // A reduced write may use no stream of a tensor, and so loads what it needs by itself.
  bool for_rows_ = false;
  // Of the frame: each fold's result, and the position in its argument that the frame has.
  std::map<NodeId, std::pair<NodeId, Position>> folds_;
  // Likewise for the nodes that it stores.
  std::map<NodeId, std::pair<NodeId, Position>> computed_;
  std::map<NodeId, int> copies_;
  // The buffers of parts.
  std::deque<PlanTensor> parts_;
  std::vector<Panel> panels_;
  std::optional<Need> need_;

  // By position and `for_rows_`.
  std::map<std::vector<int64_t>, std::map<NodeId, NodeId>> lowered_;
  std::vector<Access> read_;
  std::set<NodeId> reads_;
  size_t effort_ = 0;
};

}  // namespace kcd::program
