// The reference for pointwise kernels and reductions. The first are rows of one element.

#include <algorithm>

#include "kernels/reference/folds.h"
#include "kernels/reference/reference.h"
#include "proto/support/target.h"

namespace kcd::reference {
namespace {

using expr::Fold;
using expr::NodeId;

// Operations to evaluate, which take about a second. Past them, rows are sampled.
constexpr int64_t kBudget = int64_t{1} << 23;

class Checker {
 public:
  Checker(const Evidence& evidence, Tally& tally)
      : evidence_(evidence), tally_(tally), formulas_(evidence) {}

  absl::Status Run() {
    const v1::CompileKernelRequest& request = evidence_.request;
    const expr::Source source = request.has_reduction()
                                    ? expr::Source{"reduction.code", request.reduction().code()}
                                    : expr::Source{"pointwise.code", request.pointwise().code()};
    KCD_ASSIGN_OR_RETURN(const expr::Program program, expr::Parse(source));
    Broadcast(program);
    SplitDimensions();
    const auto& listed =
        request.has_reduction() ? request.reduction().outputs() : request.pointwise().outputs();
    const std::vector<std::string> names(listed.begin(), listed.end());
    KCD_ASSIGN_OR_RETURN(
        const auto assigned,
        expr::Compiler(graph_, formulas_.scope).CompileAssignments(program, names));
    const bool on_gpu = !ParseTarget(request.target()).value_or(Target{}).IsHost();
    for (const auto& [name, result] : evidence_.results) {
      const auto value = assigned.find(name);
      if (value == assigned.end()) return DataLoss("the code never assigns `{}`", name);
      const NodeId wide = expr::Stored(graph_, value->second, result.dtype);
      const bool reduced = !value->second.varies && !evidence_.inputs.contains(name);
      Outputs& outputs = reduced && request.has_reduction() ? reduced_ : elementwise_;
      outputs.names.push_back(name);
      outputs.nodes.push_back(graph_.Cast(result.dtype, wide));
      if (on_gpu && expr::IsStorageOnly(result.dtype)) formulas_.forms = Forms::kQuotients;
    }
    const int64_t cost = std::max<int64_t>(ElementCount(row_sizes_), 1) * graph_.size();
    Sample(
        evidence_, ElementCount(kept_sizes_), std::max<int64_t>(kBudget / cost, 4),
        [&](const std::string&, std::span<const int64_t> at) { return RowAt(at); },
        [&](int64_t begin, int64_t end) { CheckRows(begin, end); });
    return absl::OkStatus();
  }

 private:
  struct Folded {
    Fold kind;
    NodeId input;
    NodeId result;
  };
  struct Outputs {
    std::vector<std::string> names;
    std::vector<NodeId> nodes;
  };

  NodeId NewVariable(DType dtype) { return graph_.Variable(variables_++, dtype); }

  void Broadcast(const expr::Program& program) {
    for (expr::Scope::Tensor& tensor : formulas_.scope.tensors) {
      if (program.LooksUp(tensor.name) && !program.Reads(tensor.name)) continue;
      // In a reduction, a 0-d tensor does not vary along a row.
      if (tensor.rank == 0 && !evidence_.results.contains(tensor.name)) continue;
      tensor.element = NewVariable(tensor.dtype);
      const View& view = formulas_.tensors[tensor.operand];
      elements_.emplace_back(*tensor.element, &view);
      const std::vector<int64_t>& own = view.sizes;
      if (own.size() > sizes_.size()) sizes_.insert(sizes_.begin(), own.size() - sizes_.size(), 1);
      std::transform(own.rbegin(), own.rend(), sizes_.rbegin(), sizes_.rbegin(),
                     [](int64_t a, int64_t b) { return a == 1 ? b : a; });
    }
    for (size_t dim = 0; dim < sizes_.size(); ++dim)
      coordinates_.push_back(NewVariable(DType::kInt64));
    formulas_.scope.coordinates = coordinates_;
  }

  void SplitDimensions() {
    const v1::Reduction& reduction = evidence_.request.reduction();
    const int64_t rank = std::ssize(sizes_);
    for (int64_t dim = 0; dim < rank; ++dim) {
      const auto is_it = [&](int64_t listed) { return listed == dim || listed == dim - rank; };
      is_reduced_.push_back(
          evidence_.request.has_reduction() &&
          (reduction.dims().empty() || std::ranges::any_of(reduction.dims(), is_it)));
      row_sizes_.push_back(is_reduced_[dim] ? sizes_[dim] : 1);
      kept_sizes_.push_back(is_reduced_[dim] ? 1 : sizes_[dim]);
    }
    if (!evidence_.request.has_reduction()) return;
    const auto fold = [this](Fold kind, NodeId input) {
      for (const Folded& known : folds_) {
        if (known.kind == kind && known.input == input) return known.result;
      }
      const DType dtype = expr::Info(kind).gives_position ? DType::kInt64 : graph_[input].dtype;
      return folds_.emplace_back(Folded{kind, input, NewVariable(dtype)}).result;
    };
    formulas_.scope.reducer = {.fold = fold,
                               .require_elements = [] {},
                               .count = graph_.Int(DType::kInt64, ElementCount(row_sizes_)),
                               .dims = is_reduced_};
  }

  // The coordinates are a result's, which may lack the reduced dimensions.
  int64_t RowAt(std::span<const int64_t> at) const {
    int64_t row = 0;
    for (size_t dim = 0, own = 0; dim < sizes_.size() && own < at.size(); ++dim) {
      if (!is_reduced_[dim]) row = row * sizes_[dim] + at[own];
      own += !is_reduced_[dim] || at.size() == sizes_.size();
    }
    return row;
  }

  void CheckRows(int64_t begin, int64_t end) const {
    // One for each fold, and then for the two kinds of outputs.
    std::vector<Evaluator> passes;
    passes.reserve(folds_.size() + 2);
    for (const Folded& fold : folds_) passes.emplace_back(formulas_, std::span(&fold.input, 1));
    Evaluator& elementwise = passes.emplace_back(formulas_, elementwise_.nodes);
    Evaluator& reduced = passes.emplace_back(formulas_, reduced_.nodes);

    const int64_t length = ElementCount(row_sizes_);
    std::vector<int64_t> start(sizes_.size()), at(sizes_.size()), place;
    const auto run = [&](Evaluator& pass, int64_t position) {
      at = start;
      if (position > 0) {
        Unravel(position, row_sizes_, at);
        std::ranges::transform(at, start, at.begin(), std::plus());
      }
      for (size_t d = 0; d < at.size(); ++d) pass[coordinates_[d]] = Bounds::Of({.i = at[d]});
      for (const auto& [node, view] : elements_) pass[node] = Bounds::Of(view->At(at));
      pass.Run();
    };
    for (int64_t row = begin; row < end; ++row) {
      Unravel(row, kept_sizes_, start);
      for (size_t i = 0; i < folds_.size(); ++i) {
        const Folded& fold = folds_[i];
        const Bounds result = FoldRow(fold.kind, graph_[fold.input].dtype, [&](const auto& take) {
          for (int64_t position = 0; position < length; ++position) {
            run(passes[i], position);
            take(passes[i][fold.input]);
          }
        });
        for (Evaluator& pass : passes) pass[fold.result] = result;
      }
      for (int64_t position = 0; position < length && !elementwise_.names.empty(); ++position) {
        run(elementwise, position);
        Compare(elementwise_, elementwise, at);
      }
      if (reduced_.names.empty()) continue;
      run(reduced, 0);
      place.clear();
      for (size_t d = 0; d < start.size(); ++d) {
        if (!is_reduced_[d] || evidence_.request.reduction().keepdim()) place.push_back(start[d]);
      }
      Compare(reduced_, reduced, place);
    }
  }

  void Compare(const Outputs& outputs, Evaluator& pass, std::span<const int64_t> at) const {
    for (size_t i = 0; i < outputs.names.size(); ++i) {
      tally_.Compare(outputs.names[i], at, pass[outputs.nodes[i]]);
    }
  }

  const Evidence& evidence_;
  Tally& tally_;
  Formulas formulas_;
  expr::Graph& graph_ = formulas_.graph;
  int variables_ = 0;

  // All of the broadcast rank. The last two have 1 in each other's dimensions.
  std::vector<NodeId> coordinates_;
  std::vector<bool> is_reduced_;
  std::vector<int64_t> sizes_, row_sizes_, kept_sizes_;

  std::vector<std::pair<NodeId, const View*>> elements_;
  // A fold comes after those that it needs.
  std::vector<Folded> folds_;
  Outputs elementwise_, reduced_;
};

}  // namespace

absl::Status CheckFused(const Evidence& evidence, Tally& tally) {
  return Checker(evidence, tally).Run();
}

}  // namespace kcd::reference
