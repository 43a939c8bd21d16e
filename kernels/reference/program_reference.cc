// The reference for programs. It follows each element's definition, and knows nothing of kernels.

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "kernels/program/reader.h"
#include "kernels/reference/folds.h"
#include "kernels/reference/reference.h"
#include "proto/support/target.h"

namespace kcd::reference {
namespace {

using expr::NodeId;
using program::Definition;
using Coordinates = std::vector<int64_t>;

// Operations to evaluate, which take a few seconds. Elements that need more go unchecked.
constexpr int64_t kBudget = int64_t{1} << 25;
// Past this many elements of an output, they are sampled.
constexpr int64_t kMostElements = 1 << 14;
// Evaluation recurses through variables, and gives up on an element past this many.
constexpr int kDeepest = 512;

int64_t Ravel(std::span<const int64_t> at, std::span<const int64_t> sizes) {
  int64_t number = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim) number = number * sizes[dim] + at[dim];
  return number;
}

// For one thread.
class Interpreter {
 public:
  Interpreter(const Formulas& formulas, const program::TensorGraph& graph, int64_t budget)
      : formulas_(formulas), graph_(graph), budget_(budget) {}

  // `at` is in a shape that the node broadcasts to.
  Bounds Value(NodeId root, const Coordinates& at) {
    auto found = regions_.find(root);
    if (found == regions_.end()) {
      Region region{Evaluator(formulas_, {&root, 1}), formulas_.graph.Reachable({&root, 1})};
      std::erase_if(region.variables, [&](NodeId id) { return !graph_.DefinitionOf(id); });
      found = regions_.emplace(root, std::move(region)).first;
      budget_ -= formulas_.graph.size();
    }
    auto& [evaluator, variables] = found->second;
    budget_ -= static_cast<int64_t>(evaluator.steps() + variables.size());
    if (budget_ < 0 || depth_ == kDeepest) return Bounds::Anything(formulas_.graph[root].dtype);
    ++depth_;
    for (const NodeId variable : variables) evaluator[variable] = Element(variable, at);
    --depth_;
    evaluator.Run();
    return evaluator[root];
  }

  bool exhausted() const { return budget_ < 0; }

 private:
  struct Region {
    Evaluator evaluator;
    std::vector<NodeId> variables;
  };

  Bounds Element(NodeId variable, const Coordinates& outer) {
    const Definition& definition = *graph_.DefinitionOf(variable);
    const Coordinates sizes = Examples(definition.shape);
    if (ElementCount(sizes) == 0) return Bounds::Of({});
    Coordinates at(outer.end() - std::ssize(sizes), outer.end());
    for (size_t dim = 0; dim < sizes.size(); ++dim) at[dim] = std::min(at[dim], sizes[dim] - 1);

    if (const auto* input = definition.As<program::Input>()) {
      return Bounds::Of(formulas_.tensors[input->number].At(at));
    }
    if (definition.As<program::Iota>()) return Bounds::Of({.i = at[0]});
    if (const auto* indexed = definition.As<program::Indexed>()) {
      const std::optional<Coordinates> place = PlaceOf(definition, *indexed, at);
      return place ? Value(definition.args[0].node, *place) : Bounds::Anything(definition.dtype);
    }
    if (const auto* folded = definition.As<program::Folded>()) {
      const auto [entry, is_new] = folds_.try_emplace({variable, Ravel(at, sizes)});
      if (is_new) entry->second = Folded(definition.args[0], *folded, at);
      return entry->second;
    }
    if (const auto* scattered = definition.As<program::Scattered>()) {
      return Scattered(variable, *scattered, Ravel(at, sizes));
    }
    const program::Array* source = definition.args.data();
    if (const auto* joined = definition.As<program::Joined>()) {
      int64_t& place = at[joined->dim];
      while (place >= source->shape[joined->dim].example()) {
        place -= source++->shape[joined->dim].example();
      }
      return Value(source->node, at);
    }
    Coordinates inner(source->shape.size());
    Unravel(Ravel(at, sizes), Examples(source->shape), inner);
    return Value(source->node, inner);
  }

  // Nothing if an index is not known exactly.
  std::optional<Coordinates> PlaceOf(const Definition& definition, const program::Indexed& indexed,
                                     const Coordinates& at) {
    Coordinates inner;
    for (const program::Indexed::Terms& terms : indexed.dims) {
      int64_t& place = inner.emplace_back(terms.start.example());
      if (terms.dim >= 0) place += terms.step.example() * at[terms.dim];
      if (terms.arg < 0) continue;
      const Bounds index = Value(definition.args[terms.arg].node, at);
      if (index.low.i != index.high.i) return std::nullopt;
      place += index.low.i;
    }
    return inner;
  }

  Bounds Scattered(NodeId variable, const program::Scattered& scattered, int64_t place) {
    const Definition& definition = *graph_.DefinitionOf(variable);
    const Coordinates sizes = Examples(definition.args[0].shape);
    const auto [entry, is_new] = scatters_.try_emplace(variable, std::in_place);
    auto& terms = entry->second;
    Coordinates at(sizes.size());
    for (int64_t number = 0; is_new && terms && number < ElementCount(sizes); ++number) {
      Unravel(number, sizes, at);
      if (const std::optional<Coordinates> to = PlaceOf(definition, scattered.to, at)) {
        (*terms)[Ravel(*to, Examples(definition.shape))].push_back(number);
      } else {
        terms.reset();
      }
    }
    if (!terms) return Bounds::Anything(definition.dtype);
    return FoldRow(scattered.kind, definition.dtype, [&](const auto& take) {
      for (const int64_t number : (*terms)[place]) {
        Unravel(number, sizes, at);
        take(Value(definition.args[0].node, at));
      }
    });
  }

  // A scan's row ends at the element, or starts there.
  Bounds Folded(const program::Array& source, const program::Folded& fold, Coordinates row) {
    Coordinates sizes(row.size(), 1);
    for (const int dim : fold.dims) {
      sizes[dim] = fold.form == fused::Folded::Form::kPrefix
                       ? std::exchange(row[dim], 0) + 1
                       : source.shape[dim].example() - row[dim];
    }
    return FoldRow(fold.kind, source.dtype(), [&](const auto& take) {
      Coordinates at(row.size());
      for (int64_t position = 0; position < ElementCount(sizes) && !exhausted(); ++position) {
        Unravel(position, sizes, at);
        std::ranges::transform(at, row, at.begin(), std::plus());
        take(Value(source.node, at));
      }
    });
  }

  const Formulas& formulas_;
  const program::TensorGraph& graph_;
  int64_t budget_;
  int depth_ = 0;
  std::map<NodeId, Region> regions_;
  std::map<std::pair<NodeId, int64_t>, Bounds> folds_;
  // For each scatter, the numbers of the terms that reach each place, if all their indices are
  // known.
  std::map<NodeId, std::optional<std::map<int64_t, std::vector<int64_t>>>> scatters_;
};

}  // namespace

absl::Status CheckProgram(const Evidence& evidence, Tally& tally) {
  Formulas formulas(evidence);
  std::vector<PlanTensor> inputs;
  for (const expr::Scope::Tensor& tensor : formulas.scope.tensors) {
    const View& view = formulas.tensors[tensor.operand];
    inputs.push_back({.name = tensor.name,
                      .dtype = tensor.dtype,
                      .sizes = {view.sizes.begin(), view.sizes.end()},
                      .strides = {view.strides.begin(), view.strides.end()}});
  }
  program::TensorGraph graph(formulas.graph);
  KCD_ASSIGN_OR_RETURN(
      const program::Computation computation,
      program::ReadProgram(evidence.request, inputs, formulas.scope.scalars, graph));
  const bool on_gpu = !ParseTarget(evidence.request.target()).value_or(Target{}).IsHost();

  for (const program::Output& output : computation.outputs) {
    const auto found = evidence.results.find(output.name);
    if (found == evidence.results.end()) continue;
    const View& result = found->second;
    if (result.sizes != Examples(output.shape)) {
      return DataLoss("`{}` does not have the shape that the code gives it", output.name);
    }
    const NodeId root =
        formulas.graph.Cast(result.dtype, expr::Stored(formulas.graph, output.value, result.dtype));
    formulas.forms = on_gpu && expr::IsStorageOnly(result.dtype) ? Forms::kQuotients : Forms::kNone;

    // One interpreter takes every element, since they share folds.
    Interpreter interpreter(formulas, graph, evidence.check_all ? INT64_MAX : kBudget);
    std::mutex mutex;
    Sample(
        evidence, ElementCount(result.sizes), kMostElements,
        [&](const std::string& name, std::span<const int64_t> at) {
          return name == output.name ? Ravel(at, result.sizes) : -1;
        },
        [&](int64_t begin, int64_t end) {
          const std::scoped_lock lock(mutex);
          Coordinates at(result.sizes.size());
          for (int64_t number = begin; number < end; ++number) {
            Unravel(number, result.sizes, at);
            const Bounds right = interpreter.Value(root, at);
            if (interpreter.exhausted()) return;
            tally.Compare(output.name, at, right);
          }
        });
  }
  return absl::OkStatus();
}

}  // namespace kcd::reference
