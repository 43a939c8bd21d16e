// The reference for attention, a row at a time. Each result carries a bound on a right kernel's
// error, made of its roundings. Scores, mods, the softmax and sums are float32, and with 16-bit
// inputs the weights and the scores' gradients are rounded to that dtype for the products.

#include <algorithm>
#include <cfloat>

#include "kernels/reference/attention_scores.h"

namespace kcd::reference {
namespace {

// Scores to evaluate in each pass, which take a second or two. Past them, rows are sampled.
constexpr int64_t kBudget = int64_t{1} << 20;
constexpr int64_t kFewestRows = 16;

// exp(score - offset), as float32 and the GPU's exp2 give it.
Estimate Weight(const Bounds& score, double offset) {
  if (score.nan) return {0, kInfinity};
  const auto at = [&](double end, double direction) {
    const double slack = std::isinf(end) ? 0 : 0x1p-21 * (2 + std::abs(end) + std::abs(offset));
    return std::exp(end - offset + direction * slack);
  };
  return Estimate::Of({{.f = at(score.low.f, -1)}, {.f = at(score.high.f, 1)}});
}

std::array<int64_t, 4> Element(Position row, int64_t column) {
  return {row[0], row[1], row[2], column};
}

// A sum of a tensor's rows, each times a factor that is first rounded to the tensor's dtype.
class RowSum {
 public:
  RowSum(const AttentionProblem& problem, const View& rows, int64_t terms)
      : problem_(problem),
        rows_(rows),
        rounding_(problem.roundoff + problem.tf32_error + AttentionProblem::SumError(terms)),
        sums_(rows.sizes[3]) {}

  void Add(Estimate factor, Position row) {
    const double error = factor.error + factor.Reach() * rounding_ + problem_.underflow;
    int64_t offset = rows_.Offset(Element(row, 0));
    for (Estimate& sum : sums_) {
      const double x = rows_.Load(std::exchange(offset, offset + rows_.strides[3])).f;
      sum += {factor.value * x, error * std::abs(x)};
    }
  }

  // Holds the sum, times `scale`, against a row of a result.
  void Compare(Estimate scale, const std::string& name, Position row, bool may_be_nan,
               Tally& tally) const {
    for (size_t column = 0; column < sums_.size(); ++column) {
      const Estimate x = sums_[column] * scale;
      Bounds right =
          Bounds::Around(x.value, x.error + x.Reach() * (problem_.roundoff + 4 * FLT_EPSILON) +
                                      problem_.underflow);
      right.Include(CastBounds(right, DType::kFloat64, problem_.dtype));
      right.nan |= may_be_nan;
      tally.Compare(name, Element(row, static_cast<int64_t>(column)), right);
    }
  }

 private:
  const AttentionProblem& problem_;
  const View& rows_;
  const double rounding_;
  std::vector<Estimate> sums_;
};

bool AllFinite(const View& view) {
  bool finite = true;
  for (const bool nan : {true, false})
    view.ForEachNonFinite(nan, [&](auto) { return finite = false; });
  return finite;
}

class Checker {
 public:
  Checker(const AttentionProblem& problem, Tally& tally) : p_(problem), tally_(tally) {
    // What is not finite can spread through a tile from a masked position.
    for (const char* name : {"query", "key", "value", "grad_out"}) {
      may_be_nan_ |= p_.evidence.inputs.contains(name) && !AllFinite(p_.Input(name));
    }
  }

  void Run() {
    const Position query_sizes = {p_.batch, p_.heads, p_.queries};
    if (!p_.request.backward()) {
      CheckNewRows("key", p_.request.sequences().new_key(), p_.request.key_scale());
      CheckNewRows("value", p_.request.sequences().new_value(), p_.request.value_scale());
      ForRows(query_sizes, p_.keys, &Checker::CheckForward);
      return;
    }
    ForRows(query_sizes, p_.keys, &Checker::CheckQueryGradient);
    const int64_t owners = std::max<int64_t>(p_.key_batch * p_.key_heads, 1);
    ForRows({p_.key_batch, p_.key_heads, p_.key_rows}, rows_ / owners, &Checker::CheckKeyGradients);
    if (whole_) CheckCapturedGradients();
    if (whole_ && !p_.request.sinks().empty()) CheckSinksGradient();
  }

 private:
  void ForRows(Position sizes, int64_t cost, void (Checker::*check)(Position, Scores&)) {
    const int64_t count = sizes[0] * sizes[1] * sizes[2];
    const int64_t most = std::max(kBudget / std::max<int64_t>(cost, 1), kFewestRows);
    const auto row_of = [&](const std::string& result, std::span<const int64_t> at) -> int64_t {
      const bool of_keys = result == "grad_key" || result == "grad_value";
      const bool is_cache = result == "key" || result == "value";
      const bool of_queries = p_.request.backward() ? result == "grad_query" : !is_cache;
      if (!(check == &Checker::CheckKeyGradients ? of_keys : of_queries) || at.size() < 3)
        return -1;
      return (at[0] * sizes[1] + at[1]) * sizes[2] + at[2];
    };
    Sample(p_.evidence, count, whole_ ? count : most, row_of, [&](int64_t begin, int64_t end) {
      Scores scores(p_);
      for (Position row; begin < end; ++begin) {
        Unravel(begin, sizes, row);
        (this->*check)(row, scores);
      }
    });
  }

  void CheckNewRows(const std::string& cache, const std::string& rows, const std::string& scale) {
    const SequenceLayout& layout = *p_.layout;
    for (int64_t b = 0; !rows.empty() && b < layout.batch(); ++b) {
      const View& from = p_.Input(rows);
      const DType dtype = p_.Input(cache).dtype;
      const std::array sizes = {p_.key_heads, layout[b].new_keys, from.sizes[3]};
      for (int64_t i = 0; i < ElementCount(sizes); ++i) {
        Position at;
        Unravel(i, sizes, at);
        const auto [h, index, column] = at;
        double x = from.At(Element(layout.RowOfQuery({b, h, index}), column)).f;
        constexpr double kLargestFloat8 = 448;
        if (dtype != from.dtype) {
          x = std::clamp<double>(static_cast<float>(x / p_.Scale(scale, b, h)), -kLargestFloat8,
                                 kLargestFloat8);
        }
        const int64_t key = layout[b].keys.length - layout[b].new_keys + index;
        tally_.Compare(cache, Element(layout.RowOfKey({b, h, key}), column),
                       CastBounds(Bounds::Of({.f = x}), DType::kFloat64, dtype));
      }
    }
  }

  void CheckForward(Position query, Scores& scores) {
    std::vector<std::pair<int64_t, Bounds>> kept;
    Bounds top = Bounds::Of({.f = -kInfinity});
    for (int64_t key = 0; key < p_.KeysOf(query); ++key) {
      const std::optional<Bounds> score = scores.At(query, key);
      if (!score) continue;
      if (score->nan || score->high.f > FLT_MAX / 2) return;
      top = {{.f = std::max(top.low.f, score->low.f)}, {.f = std::max(top.high.f, score->high.f)}};
      kept.emplace_back(key, *score);
    }
    RowSum out(p_, p_.Input("value"), p_.keys);
    const double sink = p_.SinkOf(query);
    if (!(sink < FLT_MAX / 2)) return;
    const double offset = std::max(top.high.f, sink);
    Estimate total = sink == -kInfinity ? Estimate{} : Weight(Bounds::Of({.f = sink}), offset);
    for (const auto& [key, score] : kept) {
      const Estimate weight = Weight(score, offset);
      out.Add(weight * p_.DropoutFactor(query, key), p_.KeyFor(query, key));
      total += weight;
    }
    Bounds lse = top;
    Estimate scale = {0, 0};
    if (!kept.empty() || sink != -kInfinity) {
      total.error += total.value * AttentionProblem::SumError(p_.keys);
      // Such as where every score is so large that float32 cannot tell them apart.
      if (!(total.error < total.value / 2)) return;
      const double spread = total.error / (total.value - total.error);
      const double logarithm = offset + std::log(total.value);
      scale = {1 / total.value, spread / total.value};
      lse = Bounds::Around(logarithm, spread + 0x1p-20 * (1 + std::abs(logarithm)));
    }
    if (!kept.empty()) {
      top = Bounds::Around(top.Middle(), top.Radius() + 0x1p-21 * std::abs(top.Middle()));
    }
    out.Compare(scale * p_.ScaleFor(p_.request.value_scale(), query), "out", query, may_be_nan_,
                tally_);
    lse.nan |= may_be_nan_;
    top.nan |= may_be_nan_;
    tally_.Compare("lse", query, lse);
    tally_.Compare("max_scores", query, top);
  }

  // The weight that the given `lse` makes of a score, and its gradient. Nothing where it is masked.
  struct Pair {
    Estimate weight;
    Estimate gradient;
  };
  std::optional<Pair> PairAt(Position query, int64_t key, Scores& scores) const {
    const double lse = p_.Input("lse").At(query).f;
    const std::optional<Bounds> score = lse == -kInfinity ? std::nullopt : scores.At(query, key);
    if (!score) return std::nullopt;
    return Pair{Weight(*score, lse),
                p_.Dot(p_.Input("grad_out"), query, p_.Input("value"), p_.KeyFor(query, key)) *
                    p_.DropoutFactor(query, key)};
  }

  // What is taken from each gradient of a query's weights, as `out` gives it.
  Estimate PlainDelta(Position query) const {
    return p_.Dot(p_.Input("grad_out"), query, p_.Input("out"), query) - LseGradient(query);
  }

  Estimate LseGradient(Position query) const {
    const auto given = p_.evidence.inputs.find("grad_lse");
    const double value = given == p_.evidence.inputs.end() ? 0 : given->second.At(query).f;
    return {value, std::abs(value) * 4 * FLT_EPSILON};
  }

  Estimate SinkWeight(Position query) const {
    const double sink = p_.SinkOf(query);
    if (sink == -kInfinity) return {};
    return Weight(Bounds::Of({.f = sink}), p_.Input("lse").At(query).f);
  }

  // Whether a kernel may weigh the row again (backward/prepare.cuh).
  bool MayFindDelta(Position query) const {
    constexpr double kLeastHugeLse = 0x1p10;
    return finds_deltas_ || std::abs(p_.Input("lse").At(query).f) >= kLeastHugeLse;
  }

  // As a kernel may find it again from the weights, or else take it from `out`.
  Estimate FoundDelta(Position query, Scores& scores) {
    const Estimate plain = PlainDelta(query);
    Estimate sum, total = SinkWeight(query);
    for (int64_t key = 0; key < p_.KeysOf(query); ++key) {
      if (const std::optional<Pair> pair = PairAt(query, key, scores)) {
        sum += pair->weight * pair->gradient;
        total += pair->weight;
      }
    }
    if (total.value == 0) return plain;
    const double inverse_error =
        total.error / total.value / std::max(total.value - total.error, 0.0);
    Estimate found = sum * Estimate{1 / total.value, inverse_error} - LseGradient(query);
    found.error += std::abs(found.value - plain.value) + plain.error;
    const std::scoped_lock lock(mutex_);
    return found_deltas_[query] = found;
  }

  void CheckQueryGradient(Position query, Scores& scores) {
    const Estimate delta = MayFindDelta(query) ? FoundDelta(query, scores) : PlainDelta(query);
    RowSum gradient(p_, p_.Input("key"), p_.keys);
    if (p_.SinkOf(query) != -kInfinity) {
      const std::scoped_lock lock(mutex_);
      Estimate share = SinkWeight(query) * delta * Estimate{-1};
      share.error += share.Reach() * AttentionProblem::SumError(16) + FLT_MIN;
      of_sinks_[query[1]] += share;
    }
    for (int64_t key = 0; key < p_.KeysOf(query); ++key) {
      const std::optional<Pair> pair = PairAt(query, key, scores);
      if (!pair) continue;
      const Estimate of_score = pair->weight * (pair->gradient - delta);
      gradient.Add(of_score * Estimate::Of(scores[p_.slope]), p_.KeyFor(query, key));
      if (!whole_ || p_.sites.empty()) continue;
      const std::scoped_lock lock(mutex_);
      for (const AttentionProblem::Site& site : p_.sites) {
        Estimate share = of_score * Estimate::Of(scores[site.slope]);
        share.error += share.Reach() * AttentionProblem::SumError(rows_ + p_.keys) + FLT_MIN;
        const Bounds& offset = scores[site.offset];
        unsure_site_ |= offset.low.i != offset.high.i;
        captured_[{site.gradient, offset.low.i}] += share;
      }
    }
    gradient.Compare({p_.scale}, "grad_query", query, may_be_nan_, tally_);
  }

  void CheckKeyGradients(Position key, Scores& scores) {
    const int64_t group = p_.heads / p_.key_heads;
    const std::optional<Position> place = p_.layout->PlaceOfKey(key);
    const bool is_shared = p_.key_batch == 1 && !p_.request.has_sequences();
    const Position sizes = {is_shared ? p_.batch : 1, group,
                            place ? (*p_.layout)[(*place)[0]].queries.length : 0};
    const int64_t count = sizes[0] * sizes[1] * sizes[2];
    RowSum of_key(p_, p_.Input("query"), count);
    RowSum of_value(p_, p_.Input("grad_out"), count);
    for (int64_t i = 0; i < count; ++i) {
      Position query;
      Unravel(i, sizes, query);
      const auto [b, key_h, index] = *place;
      query = p_.layout->RowOfQuery({query[0] + b, query[1] + key_h * group, query[2]});
      const std::optional<Pair> pair = PairAt(query, index, scores);
      if (!pair) continue;
      of_value.Add(pair->weight * p_.DropoutFactor(query, index), query);
      const auto found = found_deltas_.find(query);
      Estimate delta = found == found_deltas_.end() ? PlainDelta(query) : found->second;
      if (found == found_deltas_.end() && MayFindDelta(query)) delta.error = kInfinity;
      of_key.Add(pair->weight * (pair->gradient - delta) * Estimate::Of(scores[p_.slope]), query);
    }
    of_key.Compare({p_.scale}, "grad_key", key, may_be_nan_, tally_);
    of_value.Compare({1}, "grad_value", key, may_be_nan_, tally_);
  }

  void CheckSinksGradient() {
    for (int64_t h = 0; h < p_.heads; ++h) {
      Bounds right = Bounds::Around(of_sinks_[h].value, of_sinks_[h].error);
      right.nan |= may_be_nan_;
      tally_.Compare("grad_" + p_.request.sinks(), std::array{h}, right);
    }
  }

  void CheckCapturedGradients() {
    for (const std::string& name : p_.request.captured_gradients()) {
      const std::vector<int64_t>& sizes = p_.Input(name).sizes;
      int64_t count = unsure_site_ ? 0 : 1;
      for (const int64_t size : sizes) count *= size;
      std::vector<int64_t> at(sizes.size());
      for (int64_t offset = 0; offset < count; ++offset) {
        const auto found = captured_.find({"grad_" + name, offset});
        const Estimate sum = found == captured_.end() ? Estimate{} : found->second;
        Bounds right = Bounds::Around(sum.value, sum.error);
        right.nan |= may_be_nan_;
        Unravel(offset, sizes, at);
        tally_.Compare("grad_" + name, at, right);
      }
    }
  }

  const AttentionProblem& p_;
  Tally& tally_;
  const int64_t rows_ = p_.batch * p_.heads * p_.queries;
  // Whether every row is checked.
  const bool whole_ = p_.evidence.check_all || rows_ <= kBudget / std::max<int64_t>(p_.keys, 1);
  const bool finds_deltas_ =
      p_.Input("query").dtype == DType::kFloat32 || !p_.request.captured_gradients().empty();
  bool may_be_nan_ = false;

  // The pass over the queries writes these, under the mutex, and later ones read them.
  std::mutex mutex_;
  std::map<Position, Estimate> found_deltas_;
  std::map<std::pair<std::string, int64_t>, Estimate> captured_;
  std::map<int64_t, Estimate> of_sinks_;
  bool unsure_site_ = false;
};

}  // namespace

absl::Status CheckAttention(const Evidence& evidence, Tally& tally) {
  AttentionProblem problem(evidence);
  KCD_RETURN_IF_ERROR(problem.Read());
  if (problem.layout) Checker(problem, tally).Run();
  return absl::OkStatus();
}

}  // namespace kcd::reference
