#include "kernels/program/tensor_graph.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "kernels/fused/schedule.h"
#include "kernels/fused/shape.h"
#include "kernels/plan/plan_builder.h"

namespace kcd::program {
namespace {

using expr::Op;

// Spells a definition as numbers, such that two have equal keys only if they are equal.
class Key {
 public:
  explicit Key(const Definition& definition) {
    Add(static_cast<int64_t>(definition.form.index()));
    std::visit([this](const auto& form) { AddForm(form); }, definition.form);
    AddAll(definition.shape);
    AddAll(definition.layout);
    AddAll(definition.args);
    AddAll(definition.sources);
    Add(definition.is_stored);
    Add(definition.leaf);
  }

  std::vector<int64_t> numbers() && { return std::move(numbers_); }

 private:
  void Add(SymInt value) {
    numbers_.insert(numbers_.end(), {value.key().first, value.key().second});
  }
  void Add(const Array& array) {
    Add(array.node);
    AddAll(array.shape);
  }
  void Add(const Indexed::Terms& terms) {
    AddAll(Shape{terms.start, terms.dim, terms.step, terms.arg});
  }
  void AddAll(const auto& values) {
    Add(std::ssize(values));
    for (const auto& value : values) Add(value);
  }

  void AddForm(const Input& input) { Add(input.number); }
  void AddForm(const Size& size) { Add(size.value); }
  void AddForm(const Iota&) {}
  void AddForm(const Indexed& indexed) { AddAll(indexed.dims); }
  void AddForm(const Reshaped&) {}
  void AddForm(const Multiplied&) {}
  void AddForm(const Joined& joined) { Add(joined.dim); }
  void AddForm(const Folded& folded) {
    Add(static_cast<int>(folded.kind));
    Add(static_cast<int>(folded.form));
    AddAll(folded.dims);
  }
  void AddForm(const Scattered& scattered) {
    Add(static_cast<int>(scattered.kind));
    AddForm(scattered.to);
  }

  std::vector<int64_t> numbers_;
};

}  // namespace

SymInt Known(SymInt size) { return size > 1 ? size : SymInt(size.Specialise()); }

bool Same(SymInt a, SymInt b) {
  return a.Is(b) || (a.example() == b.example() && static_cast<bool>(a == b));
}

bool Same(std::span<const SymInt> a, std::span<const SymInt> b) {
  return Examples(a) == Examples(b) &&
         std::ranges::equal(a, b, [](SymInt x, SymInt y) { return Same(x, y); });
}

bool IsEmpty(std::span<const SymInt> shape) {
  return std::ranges::any_of(shape, [](SymInt size) { return size.Is(0); });
}

Shape Broadcast(const Shape& a, const Shape& b) {
  Shape shape = a;
  if (b.size() > a.size()) shape.insert(shape.begin(), b.size() - a.size(), 1);
  std::transform(b.rbegin(), b.rend(), shape.rbegin(), shape.rbegin(),
                 [](SymInt other, SymInt own) { return own.Is(1) ? other : own; });
  return shape;
}

Shape Kept(Shape shape, std::span<const int> dims) {
  for (const int dim : dims) shape[dim] = 1;
  return shape;
}

std::vector<int> AllDimensions(size_t rank) {
  std::vector<int> dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

std::vector<SymInt> DenseLayout(const Shape& shape, std::span<const int> order) {
  const std::vector<int64_t> sizes = Examples(shape);
  return DenseStrides(Shape(sizes.begin(), sizes.end()), order);
}

DType IndexType(SymInt most) { return most < fused::kSmallLimit ? DType::kInt32 : DType::kInt64; }

DType Array::dtype() const { return graph->nodes()[node].dtype; }

Array Array::Constant(double value) const { return {graph, graph->nodes().Float(dtype(), value)}; }

Array Array::As(DType dtype) const { return With(graph->nodes().Cast(dtype, node)); }

Array TensorGraph::Define(Definition definition, expr::Range range) {
  Array result{this, -1, definition.shape};
  const auto [entry, added] = known_.try_emplace(Key(definition).numbers());
  if (added) {
    entry->second = nodes_.Variable(static_cast<int>(definitions_.size()), definition.dtype, range);
    definitions_.push_back(std::move(definition));
  }
  result.node = entry->second;
  return result;
}

const Definition* TensorGraph::DefinitionOf(NodeId node) const {
  return nodes_[node].op == Op::kVariable ? &definitions_[nodes_[node].operand] : nullptr;
}

Array TensorGraph::Integer(SymInt value) {
  if (value.IsConstant()) return {this, nodes_.Int(DType::kInt64, value.example())};
  return Define({.form = Size{value}, .dtype = DType::kInt64}, {.min = 0});
}

std::vector<SymInt> TensorGraph::LayoutOf(const Array& array) {
  std::vector<SymInt> layout = FactsOf(array.node).layout;
  layout.insert(layout.begin(), array.shape.size() - layout.size(), 0);
  return layout;
}

std::vector<int> TensorGraph::OrderOf(const Array& array) {
  const PlanTensor like{.sizes = array.shape, .strides = LayoutOf(array)};
  return fused::DimensionOrder({&like, 1}, array.rank());
}

std::vector<NodeId> TensorGraph::Reachable(std::span<const NodeId> roots) {
  std::vector<bool> needed(nodes_.size());
  for (const NodeId root : roots) needed[root] = true;
  std::vector<NodeId> found;
  for (NodeId id = nodes_.size() - 1; id >= 0; --id) {
    if (!needed[id] || inputs_.contains(id)) continue;
    for (const NodeId arg : nodes_[id].args()) needed[arg] = true;
    if (IsEmpty(ShapeOf(id))) continue;
    found.push_back(id);
    if (const Definition* definition = DefinitionOf(id)) {
      for (const Array& arg : definition->args) needed[arg.node] = true;
    }
  }
  std::ranges::reverse(found);
  return found;
}

const TensorGraph::Facts& TensorGraph::FactsOf(NodeId node) {
  while (std::ssize(facts_) <= node) facts_.push_back(Derive(static_cast<NodeId>(facts_.size())));
  return facts_[node];
}

TensorGraph::Facts TensorGraph::Derive(NodeId id) const {
  const expr::Node& node = nodes_[id];
  Facts facts{.stored_type = node.dtype};
  if (const Definition* definition = DefinitionOf(id)) {
    facts.shape = definition->shape;
    facts.layout = definition->layout;
    facts.layout.resize(facts.shape.size());
    for (size_t dim = 0; dim < facts.shape.size(); ++dim) {
      if (facts.shape[dim].example() <= 1) facts.layout[dim] = 0;
    }
    // A map only moves elements, of args[0] or of every part of a join.
    if (definition->args.empty() || definition->As<Folded>() || definition->As<Scattered>() ||
        definition->As<Multiplied>()) {
      return facts;
    }
    std::vector<DType> types;
    for (const Array& arg : std::span(definition->args)
                                .first(definition->As<Joined>() ? definition->args.size() : 1)) {
      if (!nodes_.IsZero(arg.node)) types.push_back(facts_[arg.node].stored_type);
    }
    if (!types.empty() && std::ranges::count(types, types[0]) == std::ssize(types)) {
      facts.stored_type = types[0];
    }
    return facts;
  }

  std::vector<PlanTensor> likes;
  for (const NodeId arg : node.args()) {
    const Facts& of = facts_[arg];
    if (of.shape.empty()) continue;
    facts.shape = Broadcast(facts.shape, of.shape);
    facts.layout = of.layout;
    likes.push_back({.sizes = of.shape, .strides = of.layout});
  }
  if (likes.size() > 1) {
    const int rank = static_cast<int>(facts.shape.size());
    facts.layout = DenseLayout(facts.shape, fused::DimensionOrder(likes, rank));
    for (int dim = 0; dim < rank; ++dim) {
      if (facts.shape[dim].example() <= 1) facts.layout[dim] = 0;
    }
  }
  const bool widens = node.op == Op::kCast && node.dtype == DType::kFloat32;
  if ((widens || node.op == Op::kNeg) && expr::IsStorageOnly(facts_[node.arg[0]].stored_type)) {
    facts.stored_type = facts_[node.arg[0]].stored_type;
  }
  return facts;
}

Array Apply(Op op, const Array& a) { return a.With(a.graph->nodes().Apply(op, {a.node})); }

Array Apply(Op op, const Array& a, const Array& b) {
  return {a.graph, a.graph->nodes().Apply(op, {a.node, b.node}), Broadcast(a.shape, b.shape)};
}

Array Where(const Array& condition, const Array& if_true, const Array& if_false) {
  TensorGraph* graph = condition.graph;
  return {graph, graph->nodes().Apply(Op::kSelect, {condition.node, if_true.node, if_false.node}),
          Broadcast(Broadcast(if_true.shape, if_false.shape), condition.shape)};
}

}  // namespace kcd::program
