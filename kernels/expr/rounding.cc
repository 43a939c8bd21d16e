#include "kernels/expr/rounding.h"

#include <algorithm>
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

// The distinct values of a program, in the order of evaluation.
class Flow {
 public:
  explicit Flow(std::span<const Step> steps) {
    for (const Step& step : steps) vertex_of_.push_back(step.value ? Add(step) : -1);
  }

  // For each step.
  std::vector<Rounding> Choose(std::span<const Rounding> so_far) {
    for (size_t step = 0; step < so_far.size(); ++step) {
      if (so_far[step] == Rounding::kAtOnce && vertex_of_[step] >= 0) {
        vertices_[vertex_of_[step]].rounded = true;
      }
    }
    for (Vertex& vertex : vertices_) {
      vertex.rounded = vertex.wide && (vertex.rounded || (vertex.stored && !vertex.users.empty()));
    }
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
    // It has a 16-bit dtype, and more bits than that holds.
    bool wide = false;
    // Numbers join no paths, so that a literal and a scalar give the same result.
    bool from_tensor = false;
    bool narrows = false;
    bool sums = false;
    bool stored = false;
    bool rounded = false;
    std::vector<int> users;
  };

  int Add(const Step& step) {
    const Value& value = *step.computed;
    const int next = static_cast<int>(vertices_.size());
    const int own = known_.try_emplace({value.node, value.dtype}, next).first->second;
    known_.try_emplace({step.value->node, value.dtype}, own);
    if (own == next) {
      const Standing least = step.arguments.empty() ? Standing::kZeroDimTensor : Standing::kTensor;
      vertices_.push_back({.wide = IsStorageOnly(value.dtype) && !value.exact,
                           .from_tensor = value.standing >= least,
                           .narrows = step.narrows,
                           .sums = step.sums});
    }
    vertices_[own].stored |= step.is_output;
    for (const int argument : step.arguments) {
      if (vertex_of_[argument] < 0) continue;
      Vertex& used = vertices_[vertex_of_[argument]];
      used.rounded |= step.rounds_arguments;
      if (own != next || (!used.users.empty() && used.users.back() == own)) continue;
      used.users.push_back(own);
      vertices_[own].from_tensor |= used.from_tensor;
    }
    return own;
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
    std::vector<bool> cycle_rounds(labels.size());
    std::vector<bool> summed(count);
    for (int at = 0; at < count; ++at) {
      const Vertex& vertex = vertices_[at];
      if ((vertex.rounded || vertex.narrows) && labels[before(at)] == labels[after(at)]) {
        cycle_rounds[labels[after(at)]] = true;
      }
      summed[at] = summed[at] || vertex.sums;
      if (summed[at] && vertex.users.size() == 1) summed[vertex.users[0]] = true;
    }

    // A chain of single uses through a sum is rounded only at its end. No other path can repeat a
    // sum element by element, and the squares in a norm would overflow float16.
    std::vector<bool> in_chain(count);
    for (const int at : std::views::reverse(std::views::iota(0, count))) {
      Vertex& vertex = vertices_[at];
      if (!vertex.wide || vertex.rounded || !cycle_rounds[labels[after(at)]]) continue;
      if (vertex.users.size() == 1) {
        const int user = vertex.users[0];
        in_chain[at] = in_chain[user] || vertices_[user].sums;
        in_chain[at] = in_chain[at] || (summed[at] && vertices_[user].rounded);
      }
      vertex.rounded = !in_chain[at];
    }
  }

  std::vector<Vertex> vertices_;
  std::map<std::pair<NodeId, DType>, int> known_;
  // For each step, or -1 if it has no value.
  std::vector<int> vertex_of_;
};

}  // namespace

bool RaiseRoundings(std::span<const Step> steps, std::span<Rounding> roundings) {
  const auto is_wide = [](const Step& step) {
    return step.computed && IsStorageOnly(step.computed->dtype) && !step.computed->exact;
  };
  if (std::ranges::none_of(steps, is_wide)) return false;
  bool changed = false;
  const std::vector<Rounding> chosen = Flow(steps).Choose(roundings);
  for (size_t step = 0; step < chosen.size(); ++step) {
    if (chosen[step] <= roundings[step]) continue;
    roundings[step] = chosen[step];
    changed = true;
  }
  return changed;
}

}  // namespace kcd::expr
