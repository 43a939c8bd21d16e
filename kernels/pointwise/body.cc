#include "kernels/pointwise/body.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "kernels/expr/emitter.h"

namespace kcd::pointwise {

using expr::NodeId;
using expr::Op;

NodeId Body::AddFold(expr::Fold kind, NodeId input, int number) {
  for (const Folded& known : folds) {
    if (known.kind == kind && known.input == input) return known.result;
  }
  const DType dtype = expr::Info(kind).gives_position ? DType::kInt64 : graph[input].dtype;
  folds.push_back({kind, input, graph.Variable(number + static_cast<int>(folds.size()), dtype)});
  return folds.back().result;
}

void Body::OrderFolds() {
  const std::vector<Folded> all = std::exchange(folds, {});
  for (const Folded& fold : std::views::reverse(all)) {
    if (std::ranges::binary_search(graph.Reachable(Roots()), fold.result)) {
      folds.insert(folds.begin(), fold);
    }
  }
  for (Folded& fold : folds) {
    const std::vector<NodeId> needed = graph.Reachable({&fold.input, 1});
    for (const Folded& earlier : folds) {
      if (!std::ranges::binary_search(needed, earlier.result)) continue;
      fold.pass = std::max(fold.pass, earlier.pass + 1);
    }
  }
}

std::vector<NodeId> Body::Roots() const {
  std::vector<NodeId> roots = nodes;
  roots.insert(roots.end(), {faults, reduced_faults});
  for (const Folded& fold : folds) roots.push_back(fold.input);
  return roots;
}

size_t Body::Instructions() const {
  constexpr size_t kOfLongOperation = 24;
  size_t count = nodes.size();
  for (const NodeId id : graph.Reachable(Roots())) {
    count += expr::IsLong(graph[id].op) ? kOfLongOperation : 1;
  }
  return count;
}

bool Body::NeedsPieces() const {
  constexpr size_t kMostNodesInLine = 1536;
  return graph.Reachable(Roots()).size() > kMostNodesInLine;
}

bool Body::NeedsPosition() const {
  return std::ranges::any_of(
      folds, [](const Folded& fold) { return expr::Info(fold.kind).gives_position; });
}

int Body::Passes() const {
  return folds.empty() ? 0 : std::ranges::max(folds, {}, &Folded::pass).pass + 1;
}

std::vector<NodeId> Body::RootsOfPass(int pass, std::span<const Stream> streams) const {
  std::vector<NodeId> roots;
  for (const Folded& fold : folds) {
    if (fold.pass != pass) continue;
    roots.push_back(fold.input);
    if (expr::Info(fold.kind).gives_position) roots.push_back(position);
  }
  if (pass < Passes()) return roots;
  for (size_t i = 0; i < streams.size(); ++i) {
    if (streams[i].written && !streams[i].reduced) roots.push_back(nodes[i]);
  }
  if (!roots.empty()) roots.push_back(faults);
  return roots;
}

std::vector<NodeId> Body::ReducedRoots(std::span<const Stream> streams) const {
  std::vector<NodeId> roots;
  for (size_t i = 0; i < streams.size(); ++i) {
    if (streams[i].reduced) roots.push_back(nodes[i]);
  }
  if (!roots.empty()) roots.push_back(reduced_faults);
  return roots;
}

std::vector<size_t> Body::StreamsOf(std::span<const NodeId> roots,
                                    std::span<const Stream> streams) const {
  const std::vector<NodeId> needed = graph.Reachable(roots);
  std::vector<size_t> read;
  for (size_t i = 0; i < streams.size(); ++i) {
    if (!streams[i].written && std::ranges::binary_search(needed, nodes[i])) read.push_back(i);
  }
  return read;
}

std::string Body::TypeOf(const Folded& fold) const {
  std::string types(expr::CType(graph[fold.input].dtype));
  if (expr::Info(fold.kind).gives_position)
    types += fmt::format(", {}", expr::CType(graph[position].dtype));
  return fmt::format("fold::{}<{}>", expr::Info(fold.kind).device_name, types);
}

std::vector<bool> Body::TolerantNodes(std::span<const Stream> streams) const {
  std::vector<bool> tolerant(graph.size(), true);
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (streams[i].written && SizeOf(streams[i].tensor->dtype) != 2) tolerant[nodes[i]] = false;
  }
  for (const NodeId id : settled) tolerant[id] = false;
  for (const Folded& fold : folds) tolerant[fold.input] = false;
  const std::vector<NodeId> all = graph.Reachable(Roots());
  for (const NodeId id : std::views::reverse(all)) {
    constexpr std::array kPassing = {Op::kMul, Op::kNeg, Op::kAbs, Op::kSelect};
    if (tolerant[id] && std::ranges::count(kPassing, graph[id].op) != 0) continue;
    for (const NodeId arg : graph[id].args()) tolerant[arg] = false;
  }
  return tolerant;
}

}  // namespace kcd::pointwise
