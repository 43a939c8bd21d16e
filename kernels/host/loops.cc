#include "kernels/host/loops.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <vector>

namespace kcd::host {
namespace {

using expr::Op;

struct Placed {
  // The loop that computes it. A bulk operation comes after the loop that has its arguments.
  int loop = 0;
  // The last loop that uses it.
  int last_use = 0;
};

bool IsBulk(const expr::Node& node) {
  if (!IsFloat(node.dtype) || !expr::IsLong(node.op)) return false;
  if (node.op == Op::kExp || node.op == Op::kSigmoid) return node.dtype == DType::kFloat64;
  return node.op != Op::kDiv && node.op != Op::kTruncDiv && node.op != Op::kSqrt &&
         node.op != Op::kRsqrt;
}

Values Compute(fused::KernelBuilder& builder, std::span<const NodeId> nodes, const Readers& readers,
               Value i) {
  return builder.Compute(nodes, [&](NodeId id) -> std::optional<Value> {
    const auto found = readers.find(id);
    if (found == readers.end()) return std::nullopt;
    const Value* uniform = std::get_if<Value>(&found->second);
    return uniform ? *uniform : std::get<1>(found->second)(i);
  });
}

// Computes ahead of the loops what they use that is the same for every element.
void Hoist(fused::KernelBuilder& builder, std::span<const NodeId> roots, Value length,
           Readers& readers) {
  const expr::Graph& graph = builder.body().graph;
  std::set<NodeId> varying;
  std::set<NodeId> used;
  for (const NodeId id : Needed(graph, roots, readers)) {
    if (const auto found = readers.find(id); found != readers.end()) {
      if (!std::holds_alternative<Value>(found->second)) varying.insert(id);
    } else if ((IsBulk(graph[id]) && graph[id].depends_on != 0) ||
               std::ranges::any_of(graph[id].args(),
                                   [&](NodeId arg) { return varying.contains(arg); })) {
      varying.insert(id);
      used.insert(graph[id].args().begin(), graph[id].args().end());
    }
  }
  std::erase_if(used, [&](NodeId id) {
    return varying.contains(id) || graph[id].op == Op::kConstant || graph[id].op == Op::kAddress;
  });
  const std::vector<NodeId> nodes(used.begin(), used.end());
  const Values values = Compute(builder, nodes, readers, {});
  for (size_t n = 0; n < nodes.size(); ++n) {
    readers[nodes[n]] = values[n];
    if (values[n].dtype() != DType::kBool) continue;
    // GCC cannot make a vector's mask of a bool, only of a comparison.
    readers[nodes[n]] = [end = Select(values[n], length, length.Int(0))](Value i) {
      return i < end;
    };
  }
}

// Gives a loop to each node that differs between elements and has no reader, and returns the last.
// Bulk operations come as early as they can, and the rest as late, which needs few buffers.
int Place(const expr::Graph& graph, std::span<const NodeId> roots, const Readers& readers,
          std::map<NodeId, Placed>& placed) {
  for (const NodeId id : Needed(graph, roots, readers)) {
    if (!readers.contains(id) && graph[id].depends_on != 0 && graph[id].op != Op::kVariable)
      placed.try_emplace(id);
  }
  int last = 0;
  for (auto& [id, place] : placed) {
    for (const NodeId arg : graph[id].args()) {
      if (!placed.contains(arg)) continue;
      place.loop = std::max(place.loop, placed[arg].loop + (IsBulk(graph[arg]) ? 1 : 0));
    }
    if (IsBulk(graph[id])) last = std::max(last, place.loop + 1);
  }
  for (auto& [id, place] : placed) {
    if (!IsBulk(graph[id])) place.loop = last;
  }
  const auto use = [&](NodeId id, int loop) {
    if (!placed.contains(id)) return;
    placed[id].last_use = std::max(placed[id].last_use, loop);
    placed[id].loop = std::min(placed[id].loop, loop);
  };
  for (const NodeId root : roots) use(root, last);
  for (const auto& [id, place] : std::views::reverse(placed)) {
    for (const NodeId arg : graph[id].args()) use(arg, place.loop);
  }
  return last;
}

}  // namespace

std::vector<NodeId> Needed(const expr::Graph& graph, std::span<const NodeId> roots,
                           const Readers& readers) {
  return graph.Reachable(roots, [&](NodeId id) { return readers.contains(id); });
}

void ForElements(ir::Builder& builder, const HostSchedule& schedule, Value length,
                 const ir::Builder::Trip& trip) {
  constexpr auto kOverlapped = ir::Loop::Kind::kOverlapped;
  if (schedule.masked_lanes == 0) return builder.For(kOverlapped, length, trip);
  const Value whole = length / schedule.masked_lanes * schedule.masked_lanes;
  if (!whole.IsZero()) builder.For(kOverlapped, whole, trip);
  builder.If(whole != length, [&] {
    builder.For(kOverlapped, builder.Int(schedule.masked_lanes), [&](Value lane) {
      builder.If(whole + lane < length, [&] { trip(whole + lane); });
    });
  });
}

void WriteLoops(fused::KernelBuilder& builder, const HostSchedule& schedule,
                std::span<const NodeId> roots, Readers readers, Value length, const Sink& sink) {
  const expr::Graph& graph = builder.body().graph;
  const auto loop_over = [&](std::span<const NodeId> nodes, const Sink& use) {
    ForElements(builder, schedule, length,
                [&](Value i) { use(i, Compute(builder, nodes, readers, i)); });
  };
  if (schedule.vectorised) Hoist(builder, roots, length, readers);
  std::map<NodeId, Placed> placed;
  const int last = schedule.vectorised ? Place(graph, roots, readers, placed) : 0;
  for (int loop = 0; loop < last; ++loop) {
    // What this loop leaves in buffers: the values that later ones use, and bulk operations'
    // arguments, of which the first gives way to the result.
    std::vector<NodeId> kept;
    std::vector<ir::Array> buffers;
    std::map<NodeId, size_t> firsts;
    for (const auto& [id, place] : placed) {
      if (place.loop != loop || place.last_use == loop) continue;
      firsts[id] = kept.size();
      for (const NodeId node : IsBulk(graph[id]) ? graph[id].args() : std::span(&id, 1)) {
        kept.push_back(node);
        buffers.push_back(builder.Private(graph[node].dtype, schedule.run));
      }
    }
    loop_over(kept, [&](Value i, const Values& values) {
      for (size_t n = 0; n < values.size(); ++n) builder.Write(buffers[n][i], values[n]);
    });
    for (const auto& [id, first] : firsts) {
      readers[id] = [&builder, buffer = buffers[first]](Value i) {
        return builder.Read(buffer[i]);
      };
      if (!IsBulk(graph[id])) continue;
      std::vector<ir::Place> operands;
      for (size_t n = 0; n < graph[id].args().size(); ++n)
        operands.push_back(buffers[first + n].First());
      builder.Map(graph[id].op, length, operands);
    }
  }
  loop_over(roots, sink);
}

}  // namespace kcd::host
