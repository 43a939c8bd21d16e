#include "kernels/host/loops.h"

#include <algorithm>
#include <ranges>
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

// Gives a loop to each node that differs between elements and has no reader, and returns the last.
// Bulk operations come as early as they can, and the rest as late, which needs few buffers.
int Place(const expr::Graph& graph, std::span<const NodeId> roots, const Readers& readers,
          std::map<NodeId, Placed>& placed) {
  for (std::vector<NodeId> pending(roots.begin(), roots.end()); !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (readers.contains(id) || graph[id].depends_on == 0 || graph[id].op == Op::kVariable ||
        !placed.try_emplace(id).second) {
      continue;
    }
    pending.insert(pending.end(), graph[id].args().begin(), graph[id].args().end());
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

void WriteLoops(fused::KernelBuilder& builder, const HostSchedule& schedule,
                std::span<const NodeId> roots, Readers readers, Value length, const Sink& sink) {
  const expr::Graph& graph = builder.body().graph;
  const auto loop_over = [&](std::span<const NodeId> nodes, const Sink& use) {
    builder.For(ir::Loop::Kind::kOverlapped, length, [&](Value i) {
      use(i, builder.Compute(nodes, [&](NodeId id) -> std::optional<Value> {
        const auto found = readers.find(id);
        return found == readers.end() ? std::nullopt : std::optional(found->second(i));
      }));
    });
  };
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
