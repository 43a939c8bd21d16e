// The reference for pointwise kernels and reductions. The first are rows of one element.

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "kernels/reference/reference.h"
#include "proto/support/target.h"

namespace kcd::reference {
namespace {

using expr::Fold;
using expr::NodeId;
using expr::Op;

// Operations to evaluate, which take about a second. Past them, rows are sampled.
constexpr int64_t kBudget = int64_t{1} << 23;

int64_t Product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

// Calls its argument with the bounds of each element of a row, in order.
using Row = std::function<void(const std::function<void(const Bounds&)>&)>;

double Roundoff(DType dtype) { return (dtype == DType::kFloat64 ? DBL_EPSILON : FLT_EPSILON) / 2; }
double Largest(DType dtype) { return dtype == DType::kFloat64 ? DBL_MAX : FLT_MAX; }

// Each addition errs by a rounding of its partial sum. The worst case, n roundings of the sum of
// magnitudes, would hide a wrong sum of a long row. So this allows for a tree of additions, and for
// chains of up to 16 sqrt(n) of them as far as the partial sums of interleaved lanes do grow.
Bounds SumOfFloats(const Row& row, DType dtype) {
  std::array<double, 64> partial{}, peak{};
  long double sum = 0;
  double magnitude = 0, error = 0;
  size_t count = 0;
  std::optional<Bounds> unbounded;
  row([&](const Bounds& x) {
    if (x.nan || !std::isfinite(x.low.f) || !std::isfinite(x.high.f)) {
      unbounded = unbounded ? ApplyToBounds(Op::kAdd, dtype, std::array{*unbounded, x}) : x;
      return;
    }
    const size_t lane = count++ % partial.size();
    peak[lane] = std::max(peak[lane], std::abs(partial[lane] += x.Middle()));
    sum += x.Middle();
    magnitude += std::abs(x.Middle()) + x.Radius();
    error += x.Radius();
  });
  if (magnitude > Largest(dtype) / 2) return Bounds::Anything(dtype);
  const auto n = static_cast<double>(count);
  const double growth = std::accumulate(peak.begin(), peak.end(), 0.0);
  const double chain = std::min(16 * std::sqrt(n), 8192.0);
  error += Roundoff(dtype) * std::min((n + 1) * magnitude, 32 * magnitude + chain * growth);
  const Bounds finite = Bounds::Around(static_cast<double>(sum), error);
  return unbounded ? ApplyToBounds(Op::kAdd, dtype, std::array{finite, *unbounded}) : finite;
}

Bounds ProductOfFloats(const Row& row, DType dtype) {
  Bounds product = Bounds::Of({.f = 1});
  // Powers of two: the furthest that a partial product could go in some order.
  double up = 0, down = 0, count = 2;
  row([&](const Bounds& x) {
    product = ApplyToBounds(Op::kMul, DType::kFloat64, std::array{product, x});
    const double power = std::log2(std::abs(x.Middle()) + x.Radius());
    if (std::isfinite(power)) (power > 0 ? up : down) += std::abs(power);
    ++count;
  });
  if (std::max(up, down) > std::log2(Largest(dtype)) - 3) return Bounds::Anything(dtype);
  const Bounds error = Bounds::Around(1, std::expm1(2 * count * Roundoff(dtype)));
  return ApplyToBounds(Op::kMul, DType::kFloat64, std::array{product, error});
}

// The least and the greatest place that can win.
Bounds Place(const Row& row, DType dtype, bool greatest) {
  // NaN beats any number. A long double holds every int64.
  const auto rank = [&](const Bounds& x) {
    using Key = std::pair<bool, long double>;
    const auto key = [&](expr::Number end) {
      return Key(false,
                 (IsFloat(dtype) ? end.f : static_cast<long double>(end.i)) * (greatest ? 1 : -1));
    };
    const Key nan(true, 0);
    return std::pair(x.nan && x.IsPoint(dtype) ? nan : key(greatest ? x.low : x.high),
                     x.nan ? nan : key(greatest ? x.high : x.low));
  };
  std::optional<std::pair<bool, long double>> bar;
  int64_t place = 0, leader = 0;
  row([&](const Bounds& x) {
    if (const auto least = rank(x).first; !bar || least > *bar) bar = least, leader = place;
    ++place;
  });
  Bounds winners;
  place = 0;
  row([&](const Bounds& x) {
    const auto most = rank(x).second;
    if (most > bar || (most == bar && place <= leader)) winners.Include(expr::Number{.i = place});
    ++place;
  });
  return winners;
}

Bounds FoldRow(Fold kind, DType dtype, const Row& row) {
  if (kind == Fold::kArgMax || kind == Fold::kArgMin)
    return Place(row, dtype, kind == Fold::kArgMax);
  if (IsFloat(dtype) && kind == Fold::kSum) return SumOfFloats(row, dtype);
  if (IsFloat(dtype) && kind == Fold::kProd) return ProductOfFloats(row, dtype);
  constexpr std::array kOps = {Op::kAdd, Op::kMul, Op::kOr, Op::kAnd, Op::kMax, Op::kMin};
  std::optional<Bounds> result;
  row([&](const Bounds& x) {
    result =
        result ? ApplyToBounds(kOps[static_cast<int>(kind)], dtype, std::array{*result, x}) : x;
  });
  return result.value_or(Bounds::Of({.i = kind == Fold::kProd || kind == Fold::kAll}));
}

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
    const int64_t cost = std::max<int64_t>(Product(row_sizes_), 1) * graph_.size();
    Sample(
        evidence_, Product(kept_sizes_), std::max<int64_t>(kBudget / cost, 4),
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
      const DType dtype = kind >= Fold::kArgMax ? DType::kInt64 : graph_[input].dtype;
      return folds_.emplace_back(Folded{kind, input, NewVariable(dtype)}).result;
    };
    formulas_.scope.reducer = {.fold = fold,
                               .require_elements = [] {},
                               .count = graph_.Int(DType::kInt64, Product(row_sizes_)),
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

    const int64_t length = Product(row_sizes_);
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
