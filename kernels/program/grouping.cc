#include "kernels/program/grouping.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <tuple>
#include <utility>

#include "kernels/fused/schedule.h"
#include "kernels/program/buffers.h"
#include "kernels/program/storing.h"

namespace kcd::program {
namespace {

// A join that would cut a group's frames past this many is stored, if that is another way.
constexpr size_t kMostFrames = 32;
// Past this many streams, a thread runs out of registers for its loads.
constexpr size_t kComfortableStreams = 32;
// Frames share a kernel only while it has at most this many streams.
constexpr size_t kSharedStreams = 24;
// How many earlier groups a piece of work tries to join.
constexpr int kMostTries = 6;
// Pointwise work that shares less than this part of its elements with a kernel does not join it.
// They can still share a launch.
constexpr int64_t kLeastShare = 8;
// With fewer rows to sum across, the partial sums would cost more than a second read.
constexpr int64_t kLeastCrossedRows = 16;
constexpr int64_t kShortestCrossedRow = 128;
// In Lowering::effort, of which this much takes a few seconds.
constexpr size_t kMostEffort = size_t{1} << 23;

Shape WithoutOnes(Shape shape) {
  std::erase_if(shape, [](SymInt size) { return size.Is(1); });
  return shape;
}

SymInt LengthOfRows(const Work& work) {
  return Product(work.shape) / Product(Kept(work.shape, work.dims));
}

// Whether a block's registers have room for a row of `length`, and for its column sums.
bool CanCross(const fused::Problem& problem, int64_t length, size_t sums) {
  constexpr int kMostThreads = 512;
  int bytes = 0;
  for (const fused::Stream& stream : problem.body.streams) {
    const auto varies = [&](int dim) { return stream.strides[dim].example() != 0; };
    if (stream.IsInput() && std::ranges::any_of(problem.Reduced(), varies))
      bytes += stream.ElementBytes();
  }
  const auto elements = static_cast<int>((length - 1) / 8 / kMostThreads + 1) * 8;
  return fused::RegistersToCross(elements, bytes, static_cast<int>(sums)) <=
         fused::kMostRegistersToCross;
}

class Grouper {
 public:
  Grouper(TensorGraph& graph, std::span<const Write> outputs, const Captures& captures,
          Abilities abilities, Buffers& buffers, PlanBuilder& plan)
      : graph_(graph),
        outputs_(outputs.begin(), outputs.end()),
        captures_(captures),
        abilities_(abilities),
        buffers_(buffers),
        plan_(plan) {}

  absl::StatusOr<std::vector<Group>> Run() {
    std::vector<NodeId> roots;
    for (const Write& output : outputs_)
      roots.insert(roots.end(), {output.value.node, output.value.faults});
    nodes_ = graph_.Reachable(roots);
    for (const NodeId node : FirstStored(graph_, nodes_)) AddBuffer(graph_, node, buffers_);
    in_outputs_ = PlaceProducts(graph_, nodes_, captures_, outputs_, buffers_, plan_);
    while (!PlaceAll()) {
      if (effort_ <= kMostEffort) continue;
      return InvalidArgument("program.code: it has too many views and joins to plan; split it");
    }
    for (size_t at = 0; at < groups_.size(); ++at) SumBesideRows(at);
    for (size_t at = 0; at < groups_.size(); ++at) TakeProducts(at);
    return InOrder();
  }

 private:
  // A group, or what stands in its way.
  using Outcome = std::variant<Group, Store, Misfit>;

  // Has a pointwise group compute the products that it reads, or as many as it can.
  void TakeProducts(size_t at) {
    const Group& group = groups_[at];
    if (!group.work.folds.empty() || !group.work.products.empty()) return;
    std::vector<NodeId> products;
    std::ranges::copy_if(group.reads, std::back_inserter(products), [&](NodeId node) {
      return graph_.IsProduct(node) && groups_[homes_.at(node)].work.writes.empty();
    });
    if (products.size() == 2 && TryProducts(at, products)) return;
    for (const NodeId& product : std::views::reverse(products)) {
      if (TryProducts(at, {&product, 1})) return;
    }
  }

  bool TryProducts(size_t at, std::span<const NodeId> products) {
    Group tried = groups_[at];
    for (const NodeId product : products) tried.work.products[product] = true;
    Outcome outcome = Refine(std::move(tried), -1);
    Group* group = std::get_if<Group>(&outcome);
    if (!group || LaunchesOf(*group).size() != 1) return false;
    const std::set<size_t> used = HomesOf(group->reads);
    for (const NodeId product : products) {
      const size_t home = homes_.at(product);
      if (used.contains(home) || WouldWaitForItself(home, used)) return false;
    }
    if (used.contains(at) || WouldWaitForItself(at, used)) return false;
    Lowering lowering(graph_, buffers_, group->work, captures_);
    for (const Frame& frame : group->frames) lowering.Add(frame);
    if (!SuitsEpilogue(lowering.Finish())) return false;
    groups_[at] = std::move(*group);
    for (const NodeId product : products) {
      groups_[std::exchange(homes_.at(product), at)] = {};
    }
    return true;
  }

  bool SharesProduct(const Group& one, const Group& other) const {
    return std::ranges::any_of(one.reads, [&](NodeId node) {
      return graph_.IsProduct(node) && other.reads.contains(node);
    });
  }

  int64_t CountOf(NodeId node) { return Product(graph_.ShapeOf(node)).example(); }

  const Folded* FoldOf(NodeId node) const {
    const Definition* definition = graph_.DefinitionOf(node);
    return definition ? definition->As<Folded>() : nullptr;
  }

  Write WriteOf(NodeId node) {
    const PlanTensor& buffer = buffers_.at(node);
    const NodeId no_faults = graph_.nodes().Int(DType::kInt32, 0);
    const Definition* definition = graph_.DefinitionOf(node);
    const bool scatters = definition && definition->As<Scattered>();
    return {.value = {.node = node, .faults = no_faults, .exact = true},
            .shape = scatters ? definition->args[0].shape : buffer.sizes,
            .destination = &buffer,
            .stored = node};
  }

  Work WorkOf(NodeId node) {
    if (graph_.IsProduct(node)) return {.shape = graph_.ShapeOf(node), .products = {{node, true}}};
    if (const Folded* fold = FoldOf(node)) {
      return {graph_.DefinitionOf(node)->args[0].shape, fold->dims, {node}};
    }
    const Write write = WriteOf(node);
    return {.shape = write.shape, .writes = {write}};
  }

  // Starts afresh. False if it must do so again, or has run out of effort.
  bool PlaceAll() {
    groups_.clear();
    homes_.clear();
    computed_.clear();
    for (const NodeId node : nodes_) {
      const auto buffer = buffers_.find(node);
      if (buffer == buffers_.end() || homes_.contains(node)) continue;
      if (!buffer->second.in_workspace && !in_outputs_.contains(node)) continue;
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
      AddBuffer(graph_, store->variable, buffers_);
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

    const std::set<size_t> used = HomesOf(own.reads);
    const std::vector<size_t> candidates =
        work.products.empty() ? Candidates(own, used) : std::vector<size_t>();
    int tries = 0;
    for (const size_t at : candidates) {
      std::optional<Group> joined =
          Together(groups_[at], work, used.contains(at), SharesProduct(groups_[at], own));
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

  // The groups that some work may join: first those that it uses, then those with which it shares
  // the most elements, and among equals the latest.
  std::vector<size_t> Candidates(const Group& own, const std::set<size_t>& used) {
    const int64_t count = Product(own.work.shape).example();
    std::vector<std::tuple<bool, int64_t, size_t>> ranked;
    for (size_t at = 0; at < groups_.size(); ++at) {
      int64_t shared = 0;
      for (const NodeId read : own.reads)
        shared += groups_[at].reads.contains(read) ? CountOf(read) : 0;
      if (used.contains(at) || shared >= count / kLeastShare + 1 || !own.work.folds.empty()) {
        ranked.emplace_back(used.contains(at), used.contains(at) ? 0 : shared, at);
      }
    }
    std::ranges::sort(ranked, std::greater());
    std::vector<size_t> candidates;
    candidates.reserve(ranked.size());
    for (const auto& [is_used, shared, at] : ranked) candidates.push_back(at);
    return candidates;
  }

  // Whether the work's rows fit a kernel's registers, and lie along memory.
  bool HasResidentRows(const Work& work) {
    const Array& terms = graph_.DefinitionOf(work.folds[0])->args[0];
    std::vector<int> order = graph_.OrderOf(terms);
    std::erase_if(order, [&](int dim) { return terms.shape[dim].Is(1); });
    return !IsEmpty(work.shape) &&
           std::ranges::count(FoldOf(work.folds[0])->dims, order.back()) != 0 &&
           abilities_.longest_resident_row > 0 &&
           static_cast<bool>(LengthOfRows(work) <= abilities_.longest_resident_row);
  }

  // A norm's weight has a gradient that sums across the very rows that its input's gradient folds.
  // This moves such sums of the group `at` to the kernel of the rows, which reads their terms
  // anyway, and leaves `at` only their parts to add up.
  void SumBesideRows(size_t at) {
    Group& sums = groups_[at];
    const Work& work = sums.work;
    const std::set<size_t> used = HomesOf(sums.reads);
    const auto is_plain_sum = [&](NodeId fold) {
      return FoldOf(fold)->kind == expr::Fold::kSum && !FoldOf(fold)->IsScan();
    };
    if (work.folds.empty() || !work.column_sums.empty() || sums.frames.size() != 1 ||
        !std::ranges::all_of(work.folds, is_plain_sum) ||
        !std::ranges::all_of(work.writes, &Write::reduced) ||
        Product(work.shape).example() <
            kLeastCrossedRows * Product(Kept(work.shape, work.dims)).example()) {
      return;
    }
    const std::vector<bool> across = Frame::Whole(work.shape, work.dims).reduced;
    for (const size_t other : Candidates(sums, used)) {
      Group rows = groups_[other];
      if (other == at || rows.work.folds.empty() || rows.adds_parts ||
          !rows.work.column_sums.empty() ||
          !Same(WithoutOnes(rows.work.shape), WithoutOnes(work.shape)) ||
          !std::ranges::equal(Frame::Whole(rows.work.shape, rows.work.dims).reduced, across,
                              [](bool a, bool b) { return !(a && b); }) ||
          WouldWaitForItself(other, used) || WouldWaitForItself(at, {other}) ||
          !HasResidentRows(rows.work)) {
        continue;
      }
      // Odd rows take no vectors there, and short ones that lie far apart waste most of each line.
      const int64_t length = LengthOfRows(rows.work).example();
      if (length % 4 != 0 ||
          (length < kShortestCrossedRow && Product(Kept(work.shape, work.dims)).example() > length))
        continue;
      rows.work.column_sums = work.folds;
      Outcome outcome = Refine(std::move(rows), -1);
      Group* joined = std::get_if<Group>(&outcome);
      if (!joined || joined->frames.size() != 1 || joined->streams > kComfortableStreams) continue;
      if (const auto homes = HomesOf(joined->reads); homes.contains(at) || homes.contains(other))
        continue;
      Lowering lowering(graph_, buffers_, joined->work, captures_);
      lowering.Add(joined->frames[0]);
      const fused::Problem& problem = lowering.Finish();
      if (problem.DimensionAcrossRows() >= 0 || !CanCross(problem, length, work.folds.size()))
        continue;
      groups_[other] = std::move(*joined);
      sums.adds_parts = true;
      leaves_parts_[at] = other;
      return;
    }
  }

  void Settle(Group group, size_t at, NodeId node) {
    computed_.insert(group.computes.begin(), group.computes.end());
    groups_[at] = std::move(group);
    homes_[node] = at;
  }

  // The group with `work` added, if their shapes allow it.
  std::optional<Group> Together(const Group& group, const Work& work, bool uses_it,
                                bool shares_product) {
    const Work& own = group.work;
    if (!own.products.empty()) return std::nullopt;
    const bool same_shape = Same(WithoutOnes(own.shape), WithoutOnes(work.shape));
    if (!work.folds.empty()) {
      if (!same_shape || own.folds.size() == fused::kMaxFolds ||
          Frame::Whole(own.shape, own.dims).reduced !=
              Frame::Whole(work.shape, work.dims).reduced) {
        return std::nullopt;
      }
      Group joined = group;
      joined.work.folds.push_back(work.folds[0]);
      const auto has = [&](fused::Folded::Form form) {
        return std::ranges::any_of(joined.work.folds,
                                   [&](NodeId id) { return FoldOf(id)->form == form; });
      };
      const bool two_ways = has(fused::Folded::Form::kPrefix) && has(fused::Folded::Form::kSuffix);
      return two_ways && !HasResidentRows(own) ? std::nullopt : std::optional(joined);
    }
    Write write = work.writes[0];
    // Only one kernel can be a product's epilogue.
    const bool is_epilogue =
        shares_product && own.folds.empty() && Same(Product(own.shape), Product(work.shape));
    if (!same_shape && !is_epilogue) {
      if (!uses_it || own.folds.empty()) return std::nullopt;
      const SymInt count = Product(write.shape);
      write.reduced = Same(count, Product(Kept(own.shape, own.dims)));
      if (!write.reduced && !Same(count, Product(own.shape))) return std::nullopt;
      if (write.reduced && write.stored >= 0 && graph_.DefinitionOf(write.stored) &&
          graph_.DefinitionOf(write.stored)->As<Scattered>()) {
        return std::nullopt;
      }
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
    for (const size_t needed : NeedsOf(at)) Visit(needed, seen, order);
    order.push_back(at);
  }

  std::set<size_t> NeedsOf(size_t at) const {
    std::set<size_t> needs = HomesOf(groups_[at].reads);
    if (groups_[at].adds_parts) needs.insert(leaves_parts_.at(at));
    return needs;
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

  // What a group that adds up parts still reads.
  std::set<NodeId> ReadsOfParts(const Group& group) const {
    Work work = group.work;
    for (const NodeId fold : work.folds) work.parts[fold] = {};
    Lowering lowering(graph_, buffers_, work, captures_);
    lowering.Add(group.frames[0]);
    return lowering.reads();
  }

  // Also has each group write the folds that others read, and drops what no output needs.
  std::vector<Group> InOrder() {
    std::set<size_t> seen;
    std::vector<size_t> order;
    for (size_t at = 0; at < groups_.size(); ++at) {
      if (std::ranges::any_of(groups_[at].work.writes, &Write::IsOutput)) Visit(at, seen, order);
    }
    for (const NodeId node : in_outputs_) Visit(homes_.at(node), seen, order);
    std::set<NodeId> read = in_outputs_;
    for (const size_t at : order) {
      Group& group = groups_[at];
      for (const size_t needed : NeedsOf(at))
        group.level = std::max(group.level, groups_[needed].level + 1);
      if (group.adds_parts) group.reads = ReadsOfParts(group);
      read.insert(group.reads.begin(), group.reads.end());
    }
    std::ranges::sort(order, {}, [&](size_t at) { return std::pair(groups_[at].level, at); });
    std::vector<Group> ordered;
    for (const size_t at : order) {
      Work& work = ordered.emplace_back(std::move(groups_[at])).work;
      // Another write of the group may use a stored value that no other group reads.
      for (Write& write : work.writes)
        write.is_kept = write.stored < 0 || read.contains(write.stored);
      for (auto& [product, is_kept] : work.products) is_kept = read.contains(product);
      for (const NodeId fold : work.folds) {
        if (read.contains(fold))
          work.writes.emplace_back(WriteOf(fold)).reduced = !FoldOf(fold)->IsScan();
      }
    }
    return ordered;
  }

  TensorGraph& graph_;
  std::vector<Write> outputs_;
  const Captures& captures_;
  Abilities abilities_;
  Buffers& buffers_;
  PlanBuilder& plan_;
  // The variables that are computed into outputs.
  std::set<NodeId> in_outputs_;
  // Those that the outputs need.
  std::vector<NodeId> nodes_;

  std::vector<Group> groups_;
  // The group that computes each buffer.
  std::map<NodeId, size_t> homes_;
  // For each group that adds up parts, the one that leaves them.
  std::map<size_t, size_t> leaves_parts_;
  // All that the groups compute where they use it.
  std::set<NodeId> computed_;
  size_t effort_ = 0;
};

}  // namespace

// The two halves of a rotary embedding, say, then read their input once.
std::vector<Launch> LaunchesOf(const Group& group) {
  const size_t most = std::min(kSharedStreams / std::max<size_t>(group.streams, 1),
                               fused::kMaxFolds / std::max<size_t>(group.work.folds.size(), 1));
  std::vector<Launch> launches;
  for (const Frame& frame : group.frames) {
    const auto alike = std::ranges::find_if(launches, [&](const Launch& launch) {
      return launch.size() < most && launch[0]->reduced == frame.reduced &&
             Same(launch[0]->sizes, frame.sizes);
    });
    (alike == launches.end() ? launches.emplace_back() : *alike).push_back(&frame);
  }
  return launches;
}

absl::StatusOr<std::vector<Group>> GroupWork(TensorGraph& graph, std::span<const Write> outputs,
                                             const Captures& captures, Abilities abilities,
                                             Buffers& buffers, PlanBuilder& plan) {
  return Grouper(graph, outputs, captures, abilities, buffers, plan).Run();
}

}  // namespace kcd::program
