#include "kernels/program/gradient.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "kernels/expr/derivative.h"
#include "kernels/program/views.h"

namespace kcd::program {
namespace {

using expr::Adjoint;
using expr::Op;

// What one use of a node passes to it, in the shape that the node was broadcast to for that use.
struct Share {
  Shape shape;
  Adjoint adjoint;
};

class Differentiator {
 public:
  Differentiator(TensorGraph& graph, NodeId input)
      : graph_(graph), nodes_(graph.nodes()), varies_(nodes_.size()) {
    varies_[input] = true;
    for (NodeId id = input + 1; id < nodes_.size(); ++id) {
      if (!IsFloat(nodes_[id].dtype)) continue;
      const Definition* definition = graph.DefinitionOf(id);
      varies_[id] =
          definition
              ? std::ranges::any_of(definition->sources, [&](auto& x) { return varies_[x.node]; })
              : std::ranges::any_of(nodes_[id].args(), [&](NodeId arg) { return varies_[arg]; });
    }
  }

  void Pass(const Array& gradient, const Array& to) {
    const NodeId value = nodes_.Cast(expr::ComputeType(to.dtype()), gradient.node);
    Pass({to.shape, {value, nodes_.Bool(true)}}, to.node);
  }

  // Passes all gradients down to `input`, and gives its own.
  Array Run(const Array& input) {
    while (!pending_.empty()) {
      const NodeId id = pending_.rbegin()->first;
      const Shape shape = graph_.ShapeOf(id);
      const Adjoint own = Total(pending_.extract(id).mapped(), shape);
      if (id == input.node) return input.With(own.Selected(nodes_));
      if (const Definition* definition = graph_.DefinitionOf(id)) {
        PassByRule(*definition, {&graph_, own.Selected(nodes_), shape}, {&graph_, id, shape});
        continue;
      }
      if (const std::optional<NodeId> x = ArgumentOfActivation(id)) {
        const NodeId slope =
            expr::Gradients(nodes_, id, nodes_.Float(nodes_[id].dtype, 1), {&*x, 1})[0];
        Pass({shape, {nodes_.Apply(Op::kMul, {own.value, slope}), own.active}}, *x);
        continue;
      }
      const expr::Node node = nodes_[id];
      for (size_t i = 0; i < node.args().size(); ++i) {
        if (!varies_[node.arg[i]]) continue;
        if (const std::optional<Adjoint> passed = expr::PassBack(nodes_, id, i, own)) {
          Pass({shape, *passed}, node.arg[i]);
        }
      }
    }
    return input.With(nodes_.Float(expr::ComputeType(input.dtype()), 0));
  }

 private:
  // The x of a node that is x times a gate of x, as silu, gelu and mish are. Its slope is worked
  // out before it meets the gradient, as in eager. The gradient times x could overflow where the
  // gate's own slope is 0.
  std::optional<NodeId> ArgumentOfActivation(NodeId id) {
    constexpr int kMostOperations = 16;
    const auto is_gate = [&](NodeId arg) {
      const Op op = nodes_[arg].op;
      return varies_[arg] && (op == Op::kSigmoid || op == Op::kErfc || op == Op::kTanh);
    };
    const expr::Node product = nodes_[id];
    if (product.op != Op::kMul || !varies_[product.arg[0]] || !varies_[product.arg[1]] ||
        std::ranges::none_of(product.args(), is_gate)) {
      return std::nullopt;
    }
    std::set<NodeId> ends(product.args().begin(), product.args().end());
    for (int count = 0; ends.size() > 1; ++count) {
      const expr::Node last = nodes_[ends.extract(*ends.rbegin()).value()];
      if (last.op == Op::kVariable || count == kMostOperations) return std::nullopt;
      for (const NodeId arg : last.args()) {
        if (varies_[arg]) ends.insert(arg);
      }
    }
    const NodeId x = *ends.begin();
    const bool is_alike =
        nodes_[x].dtype == product.dtype && Same(graph_.ShapeOf(x), graph_.ShapeOf(id));
    return is_alike ? std::optional(x) : std::nullopt;
  }

  // Shares of one shape are added before they are summed down, which saves folds.
  void Pass(const Share& share, NodeId to) {
    if (!varies_[to] || IsEmpty(share.shape)) return;
    std::vector<Share>& shares = pending_[to];
    const auto alike =
        std::ranges::find_if(shares, [&](auto& other) { return Same(other.shape, share.shape); });
    if (alike == shares.end()) {
      shares.push_back(share);
    } else {
      alike->adjoint = expr::Sum(nodes_, alike->adjoint, share.adjoint);
    }
  }

  void PassByRule(const Definition& definition, const Array& gradient, const Array& result) {
    for (size_t i = 0; i < definition.sources.size(); ++i) {
      const Array& source = definition.sources[i];
      if (!varies_[source.node] || IsEmpty(source.shape)) continue;
      Pass(definition.rule(gradient, result, i), source);
    }
  }

  Adjoint Total(std::span<const Share> shares, const Shape& shape) {
    const auto summed = [&](const Share& share) -> Adjoint {
      if (Same(share.shape, shape)) return share.adjoint;
      const Array whole{&graph_, share.adjoint.Selected(nodes_), share.shape};
      return {SumTo(whole, shape).node, nodes_.Bool(true)};
    };
    Adjoint total = summed(shares[0]);
    for (const Share& share : shares.subspan(1)) total = expr::Sum(nodes_, total, summed(share));
    return total;
  }

  TensorGraph& graph_;
  expr::Graph& nodes_;
  // Whether each of the nodes that were there at the start depends on the input.
  std::vector<bool> varies_;
  std::map<NodeId, std::vector<Share>> pending_;
};

}  // namespace

Array Gradient(std::span<const Array> outputs, std::span<const Array> seeds, const Array& input) {
  Differentiator differentiator(*input.graph, input.node);
  for (size_t i = 0; i < outputs.size(); ++i) differentiator.Pass(seeds[i], outputs[i]);
  return differentiator.Run(input);
}

}  // namespace kcd::program
