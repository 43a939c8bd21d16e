#include "kernels/fused/body.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>
#include <utility>

namespace kcd::fused {
namespace {

using expr::Op;

// Those who make a body number its other variables below this.
constexpr int kFirstNewVariable = 1 << 24;

bool HasAny(std::span<const NodeId> sorted, std::span<const NodeId> nodes) {
  return std::ranges::any_of(nodes,
                             [&](NodeId id) { return std::ranges::binary_search(sorted, id); });
}

size_t InstructionsOf(const Body& body, const std::vector<bool>& counts) {
  constexpr size_t kOfLongOperation = 24;
  size_t count = body.streams.size();
  for (const NodeId id : body.graph.Reachable(body.Roots())) {
    if (counts[id]) count += expr::IsLong(body.graph[id].op) ? kOfLongOperation : 1;
  }
  return count;
}

}  // namespace

NodeId Body::NewVariable(DType dtype, expr::Range range) {
  return graph.Variable(kFirstNewVariable + graph.size(), dtype, range);
}

NodeId Body::AddFold(expr::Fold kind, NodeId input, Folded::Form form) {
  for (const Folded& known : folds) {
    if (known.kind == kind && known.input == input && known.form == form) return known.results[0];
  }
  const DType dtype = expr::Info(kind).gives_position ? DType::kInt64 : graph[input].dtype;
  folds.push_back({kind, input, {NewVariable(dtype)}, form});
  return folds.back().results[0];
}

void Body::Substitute(const std::map<NodeId, NodeId>& replacements) {
  std::vector<NodeId*> uses = {&faults, &row_faults};
  for (Stream& stream : streams) {
    if (!stream.IsInput()) uses.push_back(&stream.node);
    if (stream.shift >= 0) uses.push_back(&stream.shift);
  }
  for (Folded& fold : folds) uses.push_back(&fold.input);
  std::vector<NodeId> nodes;
  nodes.reserve(uses.size());
  for (const NodeId* use : uses) nodes.push_back(*use);
  nodes = graph.Substitute(nodes, replacements);
  for (size_t i = 0; i < uses.size(); ++i) *uses[i] = nodes[i];
}

void Body::OrderFolds() {
  std::vector<NodeId> roots = OutputRoots(false);
  std::ranges::copy(OutputRoots(true), std::back_inserter(roots));
  const std::vector<Folded> all = std::exchange(folds, {});
  for (const Folded& fold : std::views::reverse(all)) {
    if (!HasAny(Needed(roots), fold.results)) continue;
    folds.insert(folds.begin(), fold);
    roots.push_back(fold.input);
  }
  for (Folded& fold : folds) fold.pass = FirstPassOf(fold.input);
}

int Body::FirstPassOf(NodeId node) const {
  int pass = 0;
  for (const size_t i : SourcesOf({&node, 1}).folds) {
    const bool waits = !folds[i].IsScan() || scans_need_totals;
    pass = std::max(pass, folds[i].pass + waits);
  }
  return pass;
}

std::vector<NodeId> Body::Roots() const {
  std::vector<NodeId> roots = {faults, row_faults};
  for (const Stream& stream : streams) {
    if (!stream.IsInput()) roots.push_back(stream.node);
    if (stream.shift >= 0) roots.push_back(stream.shift);
  }
  for (const Folded& fold : folds) roots.push_back(fold.input);
  return roots;
}

size_t Body::Instructions() const { return InstructionsOf(*this, std::vector(graph.size(), true)); }

size_t Body::InstructionsOfElement() const {
  return InstructionsOf(*this, Varying([](const Stream& stream) { return !stream.per_row; }));
}

bool Body::NeedsPieces() const {
  constexpr size_t kMostNodesInLine = 1536;
  return graph.Reachable(Roots()).size() > kMostNodesInLine;
}

bool Body::NeedsPosition() const {
  return std::ranges::any_of(
      folds, [](const Folded& fold) { return expr::Info(fold.kind).gives_position; });
}

bool Body::HasScans() const { return std::ranges::any_of(folds, &Folded::IsScan); }

int Body::Passes() const {
  int passes = 0;
  for (const Folded& fold : folds) {
    if (!fold.IsScan() || scans_need_totals) passes = std::max(passes, fold.pass + 1);
  }
  return passes;
}

std::vector<size_t> Body::FoldsOfPass(int pass) const {
  std::vector<size_t> found;
  for (size_t i = 0; i < folds.size(); ++i) {
    if (folds[i].pass == pass && (!folds[i].IsScan() || scans_need_totals)) found.push_back(i);
  }
  return found;
}

int Body::OutputPass() const {
  const int passes = Passes();
  if (passes == 0) return 0;
  const std::vector<NodeId> needed = Needed(OutputRoots(false));
  const bool waits = std::ranges::any_of(
      FoldsOfPass(passes - 1), [&](size_t i) { return HasAny(needed, folds[i].results); });
  return waits ? passes : passes - 1;
}

std::vector<size_t> Body::Outputs(bool for_rows) const {
  std::vector<size_t> found;
  for (size_t i = 0; i < streams.size() && !streams[i].IsInput(); ++i) {
    if ((streams[i].role == Stream::Role::kRowOutput) == for_rows) found.push_back(i);
  }
  return found;
}

std::vector<NodeId> Body::OutputRoots(bool for_rows) const {
  std::vector<NodeId> roots;
  for (const size_t i : Outputs(for_rows)) {
    roots.push_back(streams[i].node);
    if (streams[i].shift >= 0) roots.push_back(streams[i].shift);
  }
  if (!roots.empty()) roots.push_back(for_rows ? row_faults : faults);
  return roots;
}

std::vector<NodeId> Body::RootsOfPass(int pass) const {
  std::vector<NodeId> roots = pass == OutputPass() ? OutputRoots(false) : std::vector<NodeId>();
  for (const size_t i : FoldsOfPass(pass)) {
    roots.push_back(folds[i].input);
    if (expr::Info(folds[i].kind).gives_position) roots.push_back(position);
  }
  return roots;
}

std::vector<NodeId> Body::Needed(std::span<const NodeId> roots) const {
  std::map<NodeId, NodeId> behind;
  for (const Stream& stream : streams) {
    if (stream.IsInput() && stream.shift >= 0) behind[stream.node] = stream.shift;
  }
  for (const Folded& fold : folds) {
    if (fold.IsScan()) behind[fold.results[0]] = fold.input;
  }
  std::vector<bool> seen(graph.size());
  for (std::vector<NodeId> pending(roots.begin(), roots.end()); !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (seen[id]) continue;
    seen[id] = true;
    pending.insert(pending.end(), graph[id].args().begin(), graph[id].args().end());
    if (const auto found = behind.find(id); found != behind.end()) pending.push_back(found->second);
  }
  std::vector<NodeId> needed;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (seen[id]) needed.push_back(id);
  }
  return needed;
}

Sources Body::SourcesOf(std::span<const NodeId> roots) const {
  const std::vector<NodeId> needed = Needed(roots);
  Sources sources;
  for (size_t i = 0; i < streams.size(); ++i) {
    if (streams[i].IsInput() && HasAny(needed, {&streams[i].node, 1})) sources.streams.push_back(i);
  }
  for (size_t i = 0; i < folds.size(); ++i) {
    if (HasAny(needed, folds[i].results)) sources.folds.push_back(i);
  }
  return sources;
}

std::vector<bool> Body::Varying(const std::function<bool(const Stream&)>& varies) const {
  std::vector<bool> varying(graph.size());
  for (const Stream& stream : streams) {
    if (stream.IsInput()) varying[stream.node] = varies(stream);
  }
  for (const Folded& fold : folds) varying[fold.results[0]] = fold.IsScan();
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId arg : graph[id].args()) varying[id] = varying[id] || varying[arg];
  }
  return varying;
}

std::vector<NodeId> Body::RowValues(std::span<const NodeId> roots) const {
  const std::vector<bool> varying = Varying([](const Stream& stream) { return !stream.per_row; });
  const std::vector<NodeId> needed = Needed(roots);
  std::set<NodeId> used(roots.begin(), roots.end());
  for (const NodeId id : needed) {
    if (varying[id]) used.insert(graph[id].args().begin(), graph[id].args().end());
  }
  const Sources sources = SourcesOf(roots);
  for (const size_t i : sources.streams) {
    if (streams[i].shift >= 0) used.insert(streams[i].shift);
  }
  for (const size_t i : sources.folds) {
    if (folds[i].IsScan()) used.insert(folds[i].input);
  }
  std::erase_if(used, [&](NodeId id) { return varying[id] || graph[id].depends_on == 0; });
  return {used.begin(), used.end()};
}

std::vector<bool> Body::TolerantNodes() const {
  std::vector<bool> tolerant(graph.size(), true);
  for (const Stream& stream : streams) {
    if (stream.IsInput()) continue;
    if (stream.settled || stream.ElementBytes() != 2) tolerant[stream.node] = false;
  }
  for (const Folded& fold : folds) tolerant[fold.input] = false;
  const std::vector<NodeId> all = graph.Reachable(Roots());
  for (const NodeId id : std::views::reverse(all)) {
    constexpr std::array kPassing = {Op::kMul, Op::kNeg, Op::kAbs, Op::kSelect};
    if (tolerant[id] && std::ranges::count(kPassing, graph[id].op) != 0) continue;
    for (const NodeId arg : graph[id].args()) tolerant[arg] = false;
  }
  return tolerant;
}

}  // namespace kcd::fused
