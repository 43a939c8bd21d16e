#include "kernels/expr/graph.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "kernels/expr/interpreter.h"
#include "kernels/expr/simplify.h"

namespace kcd::expr {
namespace {

bool Commutes(Op op) {
  constexpr std::array kCommuting = {Op::kEq,  Op::kNe,  Op::kAnd, Op::kOr,
                                     Op::kXor, Op::kAdd, Op::kMul};
  return std::ranges::count(kCommuting, op) != 0;
}

Range Intersect(Range a, Range b) { return {std::max(a.min, b.min), std::min(a.max, b.max)}; }

bool WellTyped(const Graph& graph, Op op, std::span<const NodeId> args) {
  if (IsLeaf(op) || op == Op::kCast || std::ssize(args) != Info(op).arity) return false;
  const DType dtype = graph[args.back()].dtype;
  if ((Info(op).domain & DomainOf(dtype)) == 0) return false;
  if (op == Op::kLoad) return graph[args[0]].op == Op::kAddress;
  if (op == Op::kSelect) {
    return graph[args[0]].dtype == DType::kBool && graph[args[1]].dtype == dtype;
  }
  return !IsStorageOnly(dtype) && graph[args[0]].dtype == dtype;
}

}  // namespace

NodeId Graph::Int(DType dtype, int64_t value) {
  return Constant(dtype, Convert({.i = value}, DType::kInt64, dtype));
}

NodeId Graph::Float(DType dtype, double value) {
  return Constant(dtype, Convert({.f = value}, DType::kFloat64, dtype));
}

NodeId Graph::Constant(DType dtype, Number value) {
  // Processors differ in the sign of the NaN that they make.
  if (std::isnan(value.f)) value.f = std::numeric_limits<double>::quiet_NaN();
  return Intern({.op = Op::kConstant,
                 .dtype = dtype,
                 .value = value,
                 .range = IsFloat(dtype) ? Range{} : Range{value.i, value.i}});
}

NodeId Graph::Variable(int number, DType dtype, Range range) {
  return Intern({.op = Op::kVariable,
                 .dtype = dtype,
                 .operand = number,
                 .range = Intersect(range, RangeOf(dtype)),
                 .depends_on = VariableBit(number)});
}

NodeId Graph::Capture(Op op, DType dtype, int operand, int dim, Range range) {
  return Intern({.op = op,
                 .dtype = dtype,
                 .operand = operand,
                 .dim = dim,
                 .range = Intersect(range, RangeOf(dtype))});
}

NodeId Graph::Cast(DType dtype, NodeId value) {
  const DType from = nodes_[value].dtype;
  if (from == dtype) return value;
  if (nodes_[value].op == Op::kConstant) {
    return Constant(dtype, Convert(nodes_[value].value, from, dtype));
  }
  if ((IsStorageOnly(from) || IsStorageOnly(dtype)) && from != DType::kFloat32 &&
      dtype != DType::kFloat32) {
    return Cast(dtype, Cast(DType::kFloat32, value));
  }
  return Finish({.op = Op::kCast, .dtype = dtype, .arg = {value, -1, -1}});
}

NodeId Graph::Apply(Op op, std::span<const NodeId> args) {
  if (!WellTyped(*this, op, args)) {
    throw std::logic_error(fmt::format("`{}` is given the wrong arguments", Info(op).name));
  }
  const DType dtype = nodes_[args.back()].dtype;
  Node node{.op = op, .dtype = GivesBool(op) ? DType::kBool : dtype};
  if (op == Op::kLoad) node.dtype = nodes_[args[0]].dtype;
  std::ranges::copy(args, node.arg.begin());

  const auto is_constant = [&](NodeId id) { return nodes_[id].op == Op::kConstant; };
  if (std::ranges::all_of(args, is_constant)) {
    std::array<Number, 3> values;
    std::ranges::transform(args, values.begin(), [&](NodeId id) { return nodes_[id].value; });
    return Constant(node.dtype, Evaluate(op, dtype, std::span(values).first(args.size())));
  }
  if (Commutes(op) &&
      std::pair(is_constant(args[1]), args[1]) < std::pair(is_constant(args[0]), args[0])) {
    std::swap(node.arg[0], node.arg[1]);
  }
  return Finish(node);
}

NodeId Graph::Finish(Node node) {
  std::array<Range, 3> ranges;
  for (size_t i = 0; i < node.args().size(); ++i) {
    ranges[i] = nodes_[node.arg[i]].range;
    node.depends_on |= nodes_[node.arg[i]].depends_on;
  }
  const bool on_floats = IsFloat(node.dtype) || IsFloat(nodes_[node.args().back()].dtype);
  node.range = on_floats
                   ? RangeOf(node.dtype)
                   : RangeOf(node.op, node.dtype, std::span(ranges).first(node.args().size()));
  if (node.range.min == node.range.max) return Int(node.dtype, node.range.min);
  if (const std::optional<NodeId> simpler = Simplify(*this, node)) return *simpler;
  return Intern(node);
}

size_t Graph::KeyHash::operator()(const Key& key) const {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(key.data()), sizeof key});
}

NodeId Graph::Intern(const Node& node) {
  const int64_t kind = static_cast<int>(node.op) * kDTypeCount + static_cast<int>(node.dtype);
  const Key key = IsLeaf(node.op)
                      ? Key{kind,           node.operand,   node.dim,
                            node.range.min, node.range.max, std::bit_cast<int64_t>(node.value.f)}
                      : Key{kind, node.arg[0], node.arg[1], node.arg[2]};
  const auto [entry, added] = ids_.try_emplace(key, size());
  if (added) nodes_.push_back(node);
  return entry->second;
}

NodeId Graph::Copy(Node node, const std::function<NodeId(NodeId)>& own) {
  if (IsLeaf(node.op)) return Intern(node);
  for (size_t i = 0; i < node.args().size(); ++i) node.arg[i] = own(node.arg[i]);
  return node.op == Op::kCast ? Cast(node.dtype, node.arg[0]) : Apply(node.op, node.args());
}

std::vector<NodeId> Graph::Substitute(std::span<const NodeId> roots,
                                      const std::map<NodeId, NodeId>& replacements) {
  std::vector<NodeId> rebuilt(size());
  for (const NodeId id : Reachable(roots)) {
    const auto is_changed = [&](NodeId arg) { return rebuilt[arg] != arg; };
    if (const auto found = replacements.find(id); found != replacements.end()) {
      rebuilt[id] = found->second;
    } else if (std::ranges::any_of(nodes_[id].args(), is_changed)) {
      rebuilt[id] = Copy(nodes_[id], [&](NodeId arg) { return rebuilt[arg]; });
    } else {
      rebuilt[id] = id;
    }
  }
  std::vector<NodeId> results;
  results.reserve(roots.size());
  for (const NodeId root : roots) results.push_back(rebuilt[root]);
  return results;
}

std::vector<NodeId> Graph::Reachable(std::span<const NodeId> roots,
                                     const std::function<bool(NodeId)>& is_known) const {
  std::vector<bool> needed(nodes_.size());
  for (const NodeId root : roots) needed[root] = true;
  std::vector<NodeId> ids;
  for (NodeId id = size() - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    ids.push_back(id);
    if (is_known && is_known(id)) continue;
    for (const NodeId arg : nodes_[id].args()) needed[arg] = true;
  }
  std::ranges::reverse(ids);
  return ids;
}

std::optional<double> Graph::ConstantValue(NodeId id) const {
  const Node& node = nodes_[id];
  if (node.op != Op::kConstant) return std::nullopt;
  return IsFloat(node.dtype) ? node.value.f : static_cast<double>(node.value.i);
}

}  // namespace kcd::expr
