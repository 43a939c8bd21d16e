#include "kernels/program/storing.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "kernels/program/products.h"

namespace kcd::program {
namespace {

// Lowering recurses through this many variables at most, and every deeper one is stored.
constexpr int kDeepest = 48;
// A value is stored once it is computed from more folds than this. In a chain of norms, each pass
// would otherwise compute all those before it again.
constexpr size_t kMostFoldsBehind = 16;

// A fold of this many elements is plain operations, and so fuses with anything. If its result is
// broadcast back, each element would repeat it. It must then be shorter, lie along memory and be
// early in a chain, so that one thread takes the whole row (fused::UnrollShortDimension).
constexpr int kLongestInLine = 8;
constexpr int kLongestBroadcastInLine = 4;
constexpr size_t kMostFoldsBehindInLine = 4;

// A value that takes a long operation is stored if an operation on at least kManyUses
// elements uses each of its own kManyRepeats times: the sines of a rotary embedding, say.
constexpr int64_t kManyUses = 1 << 20;
constexpr int64_t kManyRepeats = 4;

class Storer {
 public:
  Storer(TensorGraph& graph, std::span<const NodeId> nodes) : graph_(graph), nodes_(nodes) {
    for (const NodeId id : std::views::reverse(nodes)) NoteUses(id);
  }

  std::vector<NodeId> Run() {
    std::vector<NodeId> stored;
    for (const NodeId id : nodes_) {
      Reach reach = ReachOf(id);
      if (IsStored(id, reach)) {
        stored.push_back(id);
        reach = {.folds = {id}};
      }
      reaches_[id] = std::move(reach);
    }
    return stored;
  }

 private:
  // What it takes to compute a node from memory.
  struct Reach {
    int depth = 0;
    bool is_costly = false;
    std::set<NodeId> folds;
  };

  int64_t CountOf(NodeId node) { return Product(graph_.ShapeOf(node)).example(); }

  // Counting from the last dimension. The array must have more than one element.
  int Innermost(const Array& array) {
    std::vector<int> order = graph_.OrderOf(array);
    std::erase_if(order, [&](int dim) { return array.shape[dim].Is(1); });
    return array.rank() - 1 - order.back();
  }

  void NoteUses(NodeId id) {
    const int64_t own = CountOf(id);
    const int64_t uses = uses_[id] = std::max(uses_[id], own);
    for (const NodeId arg : graph_.nodes()[id].args()) {
      uses_[arg] = std::max(uses_[arg], uses);
      if (own < kManyUses || own / kManyRepeats < CountOf(arg)) continue;
      // A value that is the same along memory is computed only once for each run.
      const Shape& shape = graph_.ShapeOf(arg);
      const int back = Innermost({&graph_, id, graph_.ShapeOf(id)});
      if (back < std::ssize(shape) && !shape.rbegin()[back].Is(1)) repeated_.insert(arg);
    }
    const Definition* definition = graph_.DefinitionOf(id);
    for (const Array& arg : definition ? definition->args : std::vector<Array>()) {
      const bool takes_once = definition->As<Folded>() || definition->As<Scattered>();
      const int64_t count = takes_once ? Product(definition->args[0].shape).example() : uses;
      uses_[arg.node] = std::max(uses_[arg.node], count);
    }
  }

  Reach ReachOf(NodeId id) {
    const expr::Node& node = graph_.nodes()[id];
    Reach reach{.is_costly = expr::IsLong(node.op) && IsFloat(node.dtype)};
    const auto add = [&](NodeId arg, int step) {
      const Reach& of = reaches_[arg];
      reach.depth = std::max(reach.depth, of.depth + step);
      reach.is_costly |= of.is_costly;
      reach.folds.insert(of.folds.begin(), of.folds.end());
    };
    for (const NodeId arg : node.args()) add(arg, 0);
    const Definition* definition = graph_.DefinitionOf(id);
    for (const Array& arg : definition ? definition->args : std::vector<Array>()) add(arg.node, 1);
    if (definition && definition->As<Folded>()) reach.folds.insert(id);
    return reach;
  }

  bool IsInLine(NodeId id, const Definition& definition, const Reach& reach) {
    const Folded& fold = *definition.As<Folded>();
    const Array& terms = definition.args[0];
    if (fold.IsScan() || IsEmpty(terms.shape) ||
        (fold.kind == expr::Fold::kProd && IsFloat(terms.dtype()))) {
      return false;
    }
    const bool is_broadcast = uses_[id] > CountOf(id);
    if (is_broadcast && (reach.folds.size() > kMostFoldsBehindInLine ||
                         fold.dims != std::vector{terms.rank() - 1 - Innermost(terms)})) {
      return false;
    }
    // Plain operations fix the length, and a batch's changes from call to call.
    if (std::ranges::count(fold.dims, 0) > 0 && !terms.shape[0].Is(terms.shape[0].example()))
      return false;
    SymInt count = 1;
    for (const int dim : fold.dims) count = count * terms.shape[dim];
    // A longer row's kernel is right for a short one too, so that needs no guard.
    const int longest = is_broadcast ? kLongestBroadcastInLine : kLongestInLine;
    return count.example() <= longest && static_cast<bool>(count <= longest);
  }

  bool IsStored(NodeId id, const Reach& reach) {
    if (const Definition* definition = graph_.DefinitionOf(id)) {
      if (definition->is_stored || definition->As<Scattered>() || definition->As<Multiplied>())
        return true;
      if (definition->As<Folded>() && !IsInLine(id, *definition, reach)) return true;
    }
    if (operands_.contains(id)) return true;
    // What comes of a fold is worked out once a row in the fold's own kernel.
    return reach.depth > kDeepest || reach.folds.size() > kMostFoldsBehind ||
           (repeated_.contains(id) && reach.is_costly && reach.folds.empty());
  }

  TensorGraph& graph_;
  std::span<const NodeId> nodes_;
  // For each node, the most elements of one kernel that may compute it.
  std::map<NodeId, int64_t> uses_;
  std::set<NodeId> repeated_;
  std::set<NodeId> operands_ = ComputedOperands(graph_, nodes_);
  std::map<NodeId, Reach> reaches_;
};

}  // namespace

std::set<NodeId> ComputedOperands(TensorGraph& graph, std::span<const NodeId> nodes) {
  std::set<NodeId> operands;
  for (const NodeId id : nodes) {
    if (!graph.IsProduct(id)) continue;
    for (const Array& operand : graph.DefinitionOf(id)->args) {
      const NodeId viewed = Viewed(graph, operand.node);
      const Definition* definition = graph.DefinitionOf(viewed);
      if (!(definition && definition->As<Input>()) && graph.ShapeOf(viewed).size() > 1)
        operands.insert(viewed);
    }
  }
  return operands;
}

std::vector<NodeId> FirstStored(TensorGraph& graph, std::span<const NodeId> nodes) {
  return Storer(graph, nodes).Run();
}

}  // namespace kcd::program
