#include "kernels/program/grouping.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

namespace kcd::program {
namespace {

// Lowering recurses through this many variables at most, and every deeper one is stored.
constexpr int kDeepest = 48;
// A value is stored once it is computed from more folds than this. In a chain of norms, each pass
// would otherwise compute all those before it again.
constexpr size_t kMostFoldsBehind = 16;
// A join that would cut a group's frames past this many is stored, if that is another way.
constexpr size_t kMostFrames = 32;
// Past this many streams, a thread runs out of registers for its loads.
constexpr size_t kComfortableStreams = 32;
// How many earlier groups a piece of work tries to join.
constexpr int kMostTries = 6;
// In Lowering::effort, of which this much takes a few seconds.
constexpr size_t kMostEffort = size_t{1} << 23;

Shape WithoutOnes(Shape shape) {
  std::erase_if(shape, [](SymInt size) { return size.Is(1); });
  return shape;
}

class Grouper {
 public:
  Grouper(TensorGraph& graph, std::span<const Write> outputs, const Captures& captures,
          Buffers& buffers)
      : graph_(graph), outputs_(outputs), captures_(captures), buffers_(buffers) {}

  absl::StatusOr<std::vector<Group>> Run() {
    std::vector<NodeId> roots;
    for (const Write& output : outputs_)
      roots.insert(roots.end(), {output.value.node, output.value.faults});
    nodes_ = graph_.Reachable(roots);
    AddFirstBuffers();
    while (!PlaceAll()) {
      if (effort_ <= kMostEffort) continue;
      return InvalidArgument("program.code: it has too many views and joins to plan; split it");
    }
    return InOrder();
  }

 private:
  // A group, or what stands in its way.
  using Outcome = std::variant<Group, Store, Misfit>;

  void AddBuffer(NodeId node) {
    const Array array{&graph_, node, graph_.ShapeOf(node)};
    buffers_[node] = {.name = fmt::format("buffer{}", buffers_.size()),
                      .dtype = graph_.StoredType(node),
                      .sizes = array.shape,
                      .strides = DenseStrides(array.shape, graph_.OrderOf(array)),
                      .example_alignment = pointwise::kVectorBytes,
                      .in_workspace = true};
  }

  // Gives buffers to the folds, and to the nodes whose computation has grown too long.
  void AddFirstBuffers() {
    // What it takes to compute a node from memory.
    struct Reach {
      int depth = 0;
      std::set<NodeId> folds;
    };
    std::map<NodeId, Reach> reaches;
    for (const NodeId id : nodes_) {
      Reach reach;
      const auto add = [&](NodeId arg, int step) {
        const Reach& of = reaches[arg];
        reach.depth = std::max(reach.depth, of.depth + step);
        reach.folds.insert(of.folds.begin(), of.folds.end());
      };
      for (const NodeId arg : graph_.nodes()[id].args()) add(arg, 0);
      if (const Definition* definition = graph_.DefinitionOf(id)) {
        for (const Array& arg : definition->args) add(arg.node, 1);
      }
      if (FoldOf(id) || reach.depth > kDeepest || reach.folds.size() > kMostFoldsBehind) {
        AddBuffer(id);
        reach = {.folds = {id}};
      }
      reaches[id] = std::move(reach);
    }
  }

  const Folded* FoldOf(NodeId node) const {
    const Definition* definition = graph_.DefinitionOf(node);
    return definition ? definition->As<Folded>() : nullptr;
  }

  Write WriteOf(NodeId node) {
    const PlanTensor& buffer = buffers_.at(node);
    const NodeId no_faults = graph_.nodes().Int(DType::kInt32, 0);
    return {.value = {.node = node, .faults = no_faults, .exact = true},
            .shape = buffer.sizes,
            .destination = &buffer,
            .stored = node};
  }

  Work WorkOf(NodeId node) {
    if (const Folded* fold = FoldOf(node)) {
      return {graph_.DefinitionOf(node)->args[0].shape, fold->dims, {node}};
    }
    return {.shape = graph_.ShapeOf(node), .writes = {WriteOf(node)}};
  }

  // Starts afresh. False if it must do so again, or has run out of effort.
  bool PlaceAll() {
    groups_.clear();
    homes_.clear();
    computed_.clear();
    for (const NodeId node : nodes_) {
      const auto buffer = buffers_.find(node);
      if (buffer == buffers_.end() || !buffer->second.in_workspace || homes_.contains(node))
        continue;
      if (!PlaceAfterItsNeeds(WorkOf(node), node)) return false;
    }
    return std::ranges::all_of(outputs_, [&](const Write& output) {
      return IsEmpty(output.shape) ||
             PlaceAfterItsNeeds({.shape = output.shape, .writes = {output}}, -1);
    });
  }

  // False if it needs a variable to be stored that a group already computes for itself.
  bool PlaceAfterItsNeeds(Work work, NodeId node) {
    std::vector<std::pair<Work, NodeId>> pending = {{std::move(work), node}};
    while (!pending.empty()) {
      const std::optional<Store> store = Place(pending.back().first, pending.back().second);
      if (effort_ > kMostEffort) return false;
      if (!store) {
        pending.pop_back();
        continue;
      }
      AddBuffer(store->variable);
      if (computed_.contains(store->variable)) return false;
      pending.emplace_back(WorkOf(store->variable), store->variable);
    }
    return true;
  }

  // `work` is one fold or one write, of `node` or else of an output.
  std::optional<Store> Place(const Work& work, NodeId node) {
    Outcome alone = Refine({work, {Frame::Whole(work.shape, work.dims)}}, node);
    if (effort_ > kMostEffort) return Store{};
    if (const Store* store = std::get_if<Store>(&alone)) return *store;
    Group& own = std::get<Group>(alone);

    // Groups whose folds it uses come first, and then the latest.
    const std::set<size_t> used = HomesOf(own.reads);
    std::vector<size_t> candidates(used.rbegin(), used.rend());
    for (size_t at = groups_.size(); at-- > 0;) {
      if (!used.contains(at)) candidates.push_back(at);
    }
    int tries = 0;
    for (const size_t at : candidates) {
      std::optional<Group> joined = Together(groups_[at], work, used.contains(at));
      if (!joined || WouldWaitForItself(at, used)) continue;
      if (++tries > kMostTries) break;
      Outcome outcome = Refine(*std::move(joined), node);
      Group* group = std::get_if<Group>(&outcome);
      if (!group || HomesOf(group->reads).contains(at) ||
          group->streams > std::max(kComfortableStreams, groups_[at].streams + 2)) {
        continue;
      }
      Settle(std::move(*group), at, node);
      return std::nullopt;
    }
    groups_.emplace_back();
    Settle(std::move(own), groups_.size() - 1, node);
    return std::nullopt;
  }

  void Settle(Group group, size_t at, NodeId node) {
    computed_.insert(group.computes.begin(), group.computes.end());
    groups_[at] = std::move(group);
    homes_[node] = at;
  }

  // The group with `work` added, if their shapes allow it.
  static std::optional<Group> Together(const Group& group, const Work& work, bool uses_it) {
    const Work& own = group.work;
    const bool same_shape = Same(WithoutOnes(own.shape), WithoutOnes(work.shape));
    if (!work.folds.empty()) {
      if (!same_shape || own.folds.size() == pointwise::kMaxFolds ||
          Frame::Whole(own.shape, own.dims).reduced !=
              Frame::Whole(work.shape, work.dims).reduced) {
        return std::nullopt;
      }
      Group joined = group;
      joined.work.folds.push_back(work.folds[0]);
      return joined;
    }
    Write write = work.writes[0];
    if (!same_shape) {
      if (!uses_it || own.folds.empty()) return std::nullopt;
      const SymInt count = Product(write.shape);
      write.reduced = Same(count, Product(Kept(own.shape, own.dims)));
      if (!write.reduced && !Same(count, Product(own.shape))) return std::nullopt;
    }
    Group joined = group;
    joined.work.writes.push_back(std::move(write));
    return joined;
  }

  // Splits and cuts the group's frames until each can be lowered. `node` is being placed.
  Outcome Refine(Group group, NodeId node) {
    std::vector<Frame> pending = std::exchange(group.frames, {});
    std::ranges::reverse(pending);
    group.reads.clear();
    group.streams = 0;
    while (!pending.empty()) {
      if (effort_ > kMostEffort) return Misfit{};
      const Frame frame = std::move(pending.back());
      pending.pop_back();
      Lowering lowering(graph_, buffers_, group.work, captures_);
      const std::optional<Need> need = lowering.Add(frame);
      effort_ += lowering.effort();
      if (!need) {
        group.frames.push_back(frame);
        group.reads.insert(lowering.reads().begin(), lowering.reads().end());
        for (const auto& [computed, count] : lowering.copies()) group.computes.insert(computed);
        group.streams = std::max(group.streams, lowering.streams());
      } else if (const Split* split = std::get_if<Split>(&*need)) {
        pending.push_back(frame.After(*split));
      } else if (const Cut* cut = std::get_if<Cut>(&*need)) {
        // A row cannot be shared between kernels.
        const bool too_many = group.frames.size() + pending.size() + 2 > kMostFrames;
        if (frame.reduced[cut->axis] || (too_many && cut->variable != node)) {
          return Store{cut->variable};
        }
        pending.push_back(frame.Part(cut->axis, cut->place, frame.sizes[cut->axis] - cut->place));
        pending.push_back(frame.Part(cut->axis, 0, cut->place));
      } else if (const Store* store = std::get_if<Store>(&*need)) {
        return *store;
      } else {
        return Misfit{};
      }
    }
    return group;
  }

  std::set<size_t> HomesOf(const std::set<NodeId>& nodes) const {
    std::set<size_t> homes;
    for (const NodeId node : nodes) {
      if (const auto found = homes_.find(node); found != homes_.end()) homes.insert(found->second);
    }
    return homes;
  }

  // Adds the groups that `at` needs, directly or not, and then `at`, unless they are in `seen`.
  void Visit(size_t at, std::set<size_t>& seen, std::vector<size_t>& order) const {
    if (!seen.insert(at).second) return;
    for (const size_t needed : HomesOf(groups_[at].reads)) Visit(needed, seen, order);
    order.push_back(at);
  }

  // Whether another of the groups that some work uses must come after the group `at`.
  bool WouldWaitForItself(size_t at, const std::set<size_t>& used) {
    std::set<size_t> seen;
    std::vector<size_t> order;
    for (const size_t other : used) {
      if (other != at) Visit(other, seen, order);
    }
    effort_ += seen.size();
    return seen.contains(at);
  }

  // Also has each group write the folds that others read, and drops what no output needs.
  std::vector<Group> InOrder() {
    std::set<size_t> seen;
    std::vector<size_t> order;
    for (size_t at = 0; at < groups_.size(); ++at) {
      const auto is_output = [](const Write& write) { return write.stored < 0; };
      if (std::ranges::any_of(groups_[at].work.writes, is_output)) Visit(at, seen, order);
    }
    std::set<NodeId> read;
    for (const size_t at : order) read.insert(groups_[at].reads.begin(), groups_[at].reads.end());
    std::vector<Group> ordered;
    for (const size_t at : order) {
      Work& work = ordered.emplace_back(std::move(groups_[at])).work;
      std::erase_if(work.writes, [&](const Write& write) {
        return write.stored >= 0 && !read.contains(write.stored);
      });
      for (const NodeId fold : work.folds) {
        if (read.contains(fold)) work.writes.emplace_back(WriteOf(fold)).reduced = true;
      }
    }
    return ordered;
  }

  TensorGraph& graph_;
  std::span<const Write> outputs_;
  const Captures& captures_;
  Buffers& buffers_;
  // Those that the outputs need.
  std::vector<NodeId> nodes_;

  std::vector<Group> groups_;
  // The group that computes each buffer.
  std::map<NodeId, size_t> homes_;
  // All that the groups compute where they use it.
  std::set<NodeId> computed_;
  size_t effort_ = 0;
};

}  // namespace

absl::StatusOr<std::vector<Group>> GroupWork(TensorGraph& graph, std::span<const Write> outputs,
                                             const Captures& captures, Buffers& buffers) {
  return Grouper(graph, outputs, captures, buffers).Run();
}

}  // namespace kcd::program
