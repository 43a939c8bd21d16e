// What one fused kernel computes, whatever the target.

#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "kernels/expr/compiler.h"
#include "kernels/plan/plan_builder.h"

namespace kcd::fused {

using expr::NodeId;

// How the neighbouring elements that a thread takes together, its run, lie in an operand.
enum class Access : uint8_t {
  // Side by side, and aligned.
  kVector,
  kUnaligned,
  // All in one place.
  kBroadcast,
  kStrided,
};

// Something that has a place for each element of the kernel's shape.
struct Stream {
  enum class Role : uint8_t {
    // Its node is the variable that it gives. All others take their node, which is of ComputeType
    // of the tensor's dtype.
    kInput,
    kOutput,
    // An output with one element for each row.
    kRowOutput,
    // Each element is added to the place that it names, or with kScatterMax raises it.
    kScatterAdd,
    kScatterMax,
    // A sum across rows, along the kept dimensions in which its stride is 0. The kernel leaves
    // Problem::parts partial sums in the workspace.
    kColumnSum,
  };

  // Null for a coordinate, whose elements are their own offsets.
  const PlanTensor* tensor = nullptr;
  Role role = Role::kInput;
  NodeId node = -1;
  std::vector<SymInt> strides;
  // An integer node that adds to each element's offset, or -1. It is a sum of multiples of
  // `shift_units`, and is computed only from earlier streams.
  NodeId shift = -1;
  std::vector<SymInt> shift_units;
  // An input that is broadcast, so that most of its loads come from a cache.
  bool cached = false;
  // An output that the code itself rounds. Another kernel may compute such a value again and must
  // get the same bits, so nothing in it is approximate.
  bool settled = false;

  // ScheduleBuilder fills in the rest.

  // Along Schedule::tile_dim if `transposed`, and else along dimension 0.
  Access access = Access::kStrided;
  bool transposed = false;
  // An input that is the same all along a row.
  bool per_row = false;
  // The streams, in order, whose elements alternate in memory, and which one vector access moves
  // together. A stream that is a vector by itself lists itself.
  std::vector<size_t> interleaved;
  // In a flattened schedule, its strides in Schedule::unflattened, unless it lies as the walk does.
  std::vector<SymInt> unflattened;

  bool IsInput() const { return role == Role::kInput; }
  bool Scatters() const { return role == Role::kScatterAdd || role == Role::kScatterMax; }
  // 0 for a coordinate.
  int ElementBytes() const { return tensor ? SizeOf(tensor->dtype) : 0; }
};

struct Folded {
  enum class Form : uint8_t {
    // One result, for the whole row.
    kWhole,
    // Each element's result is the sum up to and including it, from the row's start or its end.
    kPrefix,
    kSuffix,
    // The results are the greatest element m, and the sum of exp(x - m). That takes 0 for an m that
    // is infinite.
    kExponentials,
    // The results are the mean, and the sum of the squares of the deviations from it.
    kMoments,
  };

  expr::Fold kind;
  NodeId input;
  // Variables.
  std::vector<NodeId> results;
  Form form = Form::kWhole;
  // How many passes over the row must end before its own can start.
  int pass = 0;

  bool IsScan() const { return form == Form::kPrefix || form == Form::kSuffix; }
};

// Some of a body's streams and folds, by their places in it, in order.
struct Sources {
  std::vector<size_t> streams;
  std::vector<size_t> folds;
};

struct Body {
  expr::Graph graph;
  // The outputs come first.
  std::vector<Stream> streams;
  // Of the outputs that have every element.
  NodeId faults = -1;

  // The rest is for a reduction. A fold comes after those that it needs.
  std::vector<Folded> folds;
  // Of the outputs for rows.
  NodeId row_faults = -1;
  // Variables: the length of a row, and an element's place in it, by PyTorch's count.
  NodeId count = -1;
  NodeId position = -1;
  // Whether rows are split, so that a scan needs a pass of its own for the totals of their parts.
  // Otherwise it is worked in each pass that uses it.
  bool scans_need_totals = false;

  NodeId NewVariable(DType dtype, expr::Range range = {});
  // The result of a fold, which is added unless it is there.
  NodeId AddFold(expr::Fold kind, NodeId input, Folded::Form form = Folded::Form::kWhole);
  // Replaces nodes wherever they are used.
  void Substitute(const std::map<NodeId, NodeId>& replacements);
  // Drops the folds that no output needs, and gives each of the others the earliest pass.
  void OrderFolds();

  // What the outputs and folds take, and the shifts of all streams.
  std::vector<NodeId> Roots() const;
  // Roughly.
  size_t Instructions() const;
  // The same, without what a reduction works out once for each row. It needs Stream::per_row.
  size_t InstructionsOfElement() const;
  // Whether one function of it all would be slow to compile.
  bool NeedsPieces() const;
  // Whether a fold gives a position.
  bool NeedsPosition() const;
  bool HasScans() const;
  bool HasFaults() const { return !graph.IsZero(faults) || !graph.IsZero(row_faults); }

  // Those that fold.
  int Passes() const;
  // The earliest in which the node can be computed.
  int FirstPassOf(NodeId node) const;
  // The folds whose states that pass works out.
  std::vector<size_t> FoldsOfPass(int pass) const;
  // The pass that writes the outputs that have every element. It is the last that folds if they do
  // not wait for that, and else number Passes().
  int OutputPass() const;
  // The outputs for rows, or all the others.
  std::vector<size_t> Outputs(bool for_rows) const;
  // What those take, with their shifts and then their faults. Empty if there are none.
  std::vector<NodeId> OutputRoots(bool for_rows) const;
  // What that pass computes for each element.
  std::vector<NodeId> RootsOfPass(int pass) const;
  // The nodes that must be computed along with `roots`: through shifts and scans too.
  std::vector<NodeId> Needed(std::span<const NodeId> roots) const;
  Sources SourcesOf(std::span<const NodeId> roots) const;

  // For each node, whether it is computed from a scan, or from an input for which `varies` holds.
  std::vector<bool> Varying(const std::function<bool(const Stream&)>& varies) const;
  // The nodes that the elements of `roots` use which are the same all along a row, but are not
  // the same for all rows.
  std::vector<NodeId> RowValues(std::span<const NodeId> roots) const;
  // The nodes in which a small relative error does no harm: they reach the results only through
  // operations that do not magnify it, and are then rounded to 16 bits.
  std::vector<bool> TolerantNodes() const;
};

}  // namespace kcd::fused
