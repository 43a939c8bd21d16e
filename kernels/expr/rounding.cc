#include "kernels/expr/rounding.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <map>
#include <numeric>
#include <ranges>
#include <utility>

namespace kcd::expr {
namespace {

using Edge = std::pair<int, int>;

// A label for each point, which two points share if they lie on cycles that touch each other.
std::vector<int> LabelCycles(int count, std::span<const Edge> edges) {
  std::vector<std::vector<int>> neighbours(count);
  for (const auto& [a, b] : edges) {
    neighbours[a].push_back(b);
    neighbours[b].push_back(a);
  }
  std::vector<int> parent(count, -1);
  std::vector<int> depth(count, -1);
  for (int root = 0; root < count; ++root) {
    if (depth[root] >= 0) continue;
    depth[root] = 0;
    for (std::vector<int> pending = {root}; !pending.empty();) {
      const int at = pending.back();
      pending.pop_back();
      for (const int next : neighbours[at]) {
        if (depth[next] >= 0) continue;
        depth[next] = depth[at] + 1;
        parent[next] = at;
        pending.push_back(next);
      }
    }
  }

  // Each edge outside that forest closes a cycle, whose points all get the label of its highest.
  std::vector<int> labels(count);
  std::iota(labels.begin(), labels.end(), 0);
  const auto find = [&](int at) {
    while (labels[at] != at) at = labels[at] = labels[labels[at]];
    return at;
  };
  for (auto [a, b] : edges) {
    if (parent[a] == b || parent[b] == a) continue;
    for (a = find(a), b = find(b); a != b; a = labels[a] = find(parent[a])) {
      if (depth[a] < depth[b]) std::swap(a, b);
    }
  }
  for (int at = 0; at < count; ++at) labels[at] = find(at);
  return labels;
}

bool IsOneOf(const EvaluatedTerm& step, std::initializer_list<std::string_view> operations) {
  return std::ranges::count(operations, step.operation) != 0;
}

bool IsPower(const EvaluatedTerm& step) { return IsOneOf(step, {"**", "pow"}); }

// Whether the operation adds, so that terms of both signs can cancel and leave only their rounding
// errors.
bool Adds(const EvaluatedTerm& step) {
  return step.sums ||
         (step.arguments.size() > 1 && IsOneOf(step, {"+", "-", "add", "sub", "lerp"}));
}

bool HasRestrictedDomain(const EvaluatedTerm& step, std::span<const EvaluatedTerm> steps) {
  if (IsPower(step)) {
    const EvaluatedTerm& exponent = steps[step.arguments.back()];
    return exponent.constant ? *exponent.constant != std::trunc(*exponent.constant)
                             : IsFloat(exponent.value->dtype);
  }
  return IsOneOf(
      step, {"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "asin", "acos", "acosh", "atanh"});
}

// The distinct values of a program, in the order of evaluation.
class Flow {
 public:
  explicit Flow(std::span<const EvaluatedTerm> steps) : steps_(steps) {
    for (const EvaluatedTerm& step : steps) vertex_of_.push_back(step.value ? Add(step) : -1);
  }

  // Returns a rounding for each step.
  std::vector<Rounding> Choose(std::span<const Rounding> so_far) {
    for (size_t step = 0; step < so_far.size(); ++step) {
      if (so_far[step] == Rounding::kAtOnce && vertex_of_[step] >= 0) {
        vertices_[vertex_of_[step]].rounded = true;
      }
    }
    for (Vertex& vertex : vertices_) {
      vertex.rounded = vertex.wide && (vertex.rounded || (vertex.stored && !vertex.users.empty()));
    }
    RoundBeforeRestrictedDomains();
    RoundCycles();

    std::vector<Rounding> roundings(so_far.size(), Rounding::kNever);
    for (size_t step = 0; step < roundings.size(); ++step) {
      if (vertex_of_[step] < 0) continue;
      const Vertex& vertex = vertices_[vertex_of_[step]];
      if (vertex.stored && vertex.wide) roundings[step] = Rounding::kWhenStored;
      if (vertex.rounded) roundings[step] = Rounding::kAtOnce;
    }
    return roundings;
  }

 private:
  struct Vertex {
    // The value has a 16-bit dtype, and more bits than that dtype holds.
    bool wide = false;
    // Only values that come from tensors join paths, so that a literal and a scalar give the same
    // result.
    bool from_tensor = false;
    bool narrows = false;
    bool sums = false;
    bool stored = false;
    bool rounded = false;
    bool is_16_bit = false;
    bool nonnegative = false;
    // Whether its sign can hang on how the terms of a 16-bit sum or difference are rounded.
    bool cancels = false;
    bool has_restricted_domain = false;
    std::vector<int> arguments;
    // The vertices for the lists of these names in EvaluatedTerm.
    std::vector<int> converted;
    std::vector<int> unconverted;
    std::vector<int> users;
  };

  int Add(const EvaluatedTerm& step) {
    const TypedNode& value = *step.computed;
    const int next = static_cast<int>(vertices_.size());
    const int own = known_.try_emplace({value.node, value.dtype}, next).first->second;
    known_.try_emplace({step.value->node, value.dtype}, own);
    if (own == next) {
      const OperandKind least =
          step.arguments.empty() ? OperandKind::kZeroDimTensor : OperandKind::kTensor;
      vertices_.push_back({.wide = IsStorageOnly(value.dtype) && !value.exact,
                           .from_tensor = Dominant(value.kind, least) == value.kind,
                           .narrows = step.narrows,
                           .sums = step.sums,
                           .is_16_bit = IsStorageOnly(value.dtype),
                           .has_restricted_domain = HasRestrictedDomain(step, steps_)});
    }
    vertices_[own].stored |= step.is_output;
    for (const int argument : step.arguments) {
      if (vertex_of_[argument] < 0) continue;
      Vertex& used = vertices_[vertex_of_[argument]];
      used.rounded |= step.rounds_arguments;
      if (own != next || (!used.users.empty() && used.users.back() == own)) continue;
      used.users.push_back(own);
      Vertex& vertex = vertices_[own];
      vertex.from_tensor |= used.from_tensor;
      vertex.arguments.push_back(vertex_of_[argument]);
      const NodeId node = steps_[argument].value->node;
      if (std::ranges::count(step.converted, node))
        vertex.converted.push_back(vertex_of_[argument]);
      if (std::ranges::count(step.unconverted, node)) {
        vertex.unconverted.push_back(vertex_of_[argument]);
      }
    }
    if (own == next) {
      Vertex& vertex = vertices_[own];
      vertex.nonnegative = IsNonnegative(step, vertex);
      vertex.cancels =
          vertex.is_16_bit && !vertex.nonnegative && (Adds(step) || AnyArgumentCancels(vertex));
    }
    return own;
  }

  // A scalar or a 0-d tensor is taken to be nonnegative, as a norm's epsilon and count are.
  bool IsNonnegative(const EvaluatedTerm& step, const Vertex& vertex) const {
    if (step.constant) return *step.constant >= 0;
    if (step.value->dtype == DType::kBool) return true;
    if (step.operation.empty()) return step.value->kind != OperandKind::kTensor;
    if (IsOneOf(step, {"abs", "square", "sqrt", "rsqrt", "hypot", "exp", "exp2", "cosh", "sigmoid",
                       "softplus", "var", "std"})) {
      return true;
    }
    if (IsOneOf(step, {"*", "mul"}) && vertex.arguments.size() == 1) return true;
    if (IsPower(step)) {
      const EvaluatedTerm& exponent = steps_[step.arguments.back()];
      const bool is_odd = std::abs(std::fmod(exponent.constant.value_or(0), 2)) == 1;
      if (exponent.value->kind == OperandKind::kPythonNumber && !is_odd) return true;
    } else if (!step.moves &&
               !IsOneOf(step, {"+",         "*",         "/",           "if",         "add",
                               "mul",       "div",       "true_divide", "reciprocal", "min",
                               "max",       "minimum",   "maximum",     "clamp",      "clip",
                               "clamp_min", "clamp_max", "where",       "cast",       "item",
                               "sum",       "mean",      "prod",        "amax",       "amin"})) {
      return false;
    }
    return std::ranges::all_of(vertex.arguments, [&](int at) { return vertices_[at].nonnegative; });
  }

  bool AnyArgumentCancels(const Vertex& vertex) const {
    return std::ranges::any_of(vertex.arguments, [&](int at) { return vertices_[at].cancels; });
  }

  // In sqrt(1 - x / 0.3), only eager's roundings may keep the argument in range. So all the 16-bit
  // steps that lead to such an argument are rounded.
  void RoundBeforeRestrictedDomains() {
    std::vector<bool> leads(vertices_.size());
    for (size_t at = vertices_.size(); at-- > 0;) {
      Vertex& vertex = vertices_[at];
      vertex.rounded |= leads[at] && vertex.wide;
      for (const int argument : vertex.arguments) {
        const Vertex& used = vertices_[argument];
        if (leads[at] ? used.is_16_bit : vertex.has_restricted_domain && used.cancels) {
          leads[argument] = true;
        }
      }
    }
  }

  // Where two paths part and meet again, and one of them rounds, both must round as eager does.
  // A value is two points, before and after its own rounding, so that a value which is rounded
  // before the paths part, or after they meet, is not on their cycle.
  void RoundCycles() {
    const int count = static_cast<int>(vertices_.size());
    const auto before = [](int vertex) { return 2 * vertex; };
    const auto after = [](int vertex) { return 2 * vertex + 1; };
    std::vector<Edge> edges;
    for (int at = 0; at < count; ++at) {
      if (!vertices_[at].from_tensor) continue;
      edges.emplace_back(before(at), after(at));
      for (const int user : vertices_[at].users) edges.emplace_back(after(at), before(user));
    }
    const std::vector<int> labels = LabelCycles(2 * count, edges);
    const auto is_on_cycle = [&](std::span<const int> arguments, int user) {
      return std::ranges::any_of(arguments,
                                 [&](int at) { return labels[after(at)] == labels[before(user)]; });
    };
    std::vector<bool> cycle_rounds(labels.size());
    std::vector<bool> summed(count);
    for (int at = 0; at < count; ++at) {
      const Vertex& vertex = vertices_[at];
      if ((vertex.rounded || vertex.narrows) && labels[before(at)] == labels[after(at)]) {
        cycle_rounds[labels[after(at)]] = true;
      }
      if (is_on_cycle(vertex.converted, at)) cycle_rounds[labels[before(at)]] = true;
      summed[at] = summed[at] || vertex.sums;
      if (summed[at] && vertex.users.size() == 1) summed[vertex.users[0]] = true;
    }

    // A chain of single uses through a sum is rounded only at its end. No other path can repeat a
    // sum element by element, and the squares in a norm would overflow float16.
    std::vector<bool> in_chain(count);
    for (const int at : std::views::reverse(std::views::iota(0, count))) {
      Vertex& vertex = vertices_[at];
      // The value is rounded even where the paths meet, as in cast(n, bfloat16) / n, whose divisor
      // would otherwise keep its bits.
      vertex.rounded |=
          vertex.wide && cycle_rounds[labels[before(at)]] && is_on_cycle(vertex.unconverted, at);
      if (!vertex.wide || vertex.rounded || !cycle_rounds[labels[after(at)]]) continue;
      if (vertex.users.size() == 1) {
        const int user = vertex.users[0];
        in_chain[at] = in_chain[user] || vertices_[user].sums;
        in_chain[at] = in_chain[at] || (summed[at] && vertices_[user].rounded);
      }
      vertex.rounded = !in_chain[at];
    }
  }

  std::span<const EvaluatedTerm> steps_;
  std::vector<Vertex> vertices_;
  std::map<std::pair<NodeId, DType>, int> known_;
  // The vertex of each step, or -1 for a step that has no value.
  std::vector<int> vertex_of_;
};

}  // namespace

bool RaiseRoundings(std::span<const EvaluatedTerm> steps, std::span<Rounding> roundings) {
  const auto is_wide = [](const EvaluatedTerm& step) {
    return step.computed && IsStorageOnly(step.computed->dtype) && !step.computed->exact;
  };
  if (std::ranges::none_of(steps, is_wide)) return false;
  bool changed = false;
  const std::vector<Rounding> chosen = Flow(steps).Choose(roundings);
  for (size_t step = 0; step < chosen.size(); ++step) {
    const bool is_stricter =
        roundings[step] == Rounding::kNever || chosen[step] == Rounding::kAtOnce;
    if (chosen[step] == roundings[step] || !is_stricter) continue;
    roundings[step] = chosen[step];
    changed = true;
  }
  return changed;
}

}  // namespace kcd::expr
