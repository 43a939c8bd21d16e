#include "kernels/host/loops.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <vector>

namespace kcd::host {
namespace {

using expr::NodeId;
using expr::Op;

struct Placed {
  // The loop that computes it. A bulk operation comes after the loop that has its arguments.
  int loop = 0;
  // The last loop that uses it.
  int last_use = 0;
};

std::string Loop(std::string_view length, std::string_view element) {
  return fmt::format("KCD_VECTORISE\nfor (int i = 0; i < {}; ++i) {{\n{}}}\n", length, element);
}

}  // namespace

std::string DeclareBuffer(std::string_view type, std::string_view name) {
  return fmt::format("alignas(64) {} {}[Shape::kRun];\n", type, name);
}

LoopWriter::LoopWriter(const expr::Graph& graph, bool vectorised, bool in_pieces)
    : graph_(&graph),
      vectorised_(vectorised),
      in_pieces_(in_pieces),
      emitter_(graph, {.outline = !vectorised, .in_pieces = in_pieces}) {}

void LoopWriter::Bind(NodeId node, std::string expression) {
  emitter_.Bind(node, std::move(expression));
  known_.insert(node);
}

std::string LoopWriter::Uniform(std::span<const NodeId> roots) {
  std::string code;
  for (const NodeId id : graph_->Reachable(roots)) {
    const expr::Node& node = (*graph_)[id];
    if (node.depends_on != 0) continue;
    known_.insert(id);
    if (expr::IsCapture(node.op)) {
      // A copy, which the compiler knows that no store changes.
      code += fmt::format("const auto {0} = params.{0};\n", expr::CaptureName(id));
      emitter_.Bind(id, expr::CaptureName(id));
    } else if (!in_pieces_) {
      code += emitter_.Emit({&id, 1}, "");
    }
  }
  return in_pieces_ ? code + emitter_.EmitUniform(roots, "") : code;
}

bool LoopWriter::IsBulk(NodeId id) const {
  const expr::Node& node = (*graph_)[id];
  if (!IsFloat(node.dtype) || !expr::IsLong(node.op)) return false;
  if (node.op == Op::kExp || node.op == Op::kSigmoid) return node.dtype == DType::kFloat64;
  return node.op != Op::kDiv && node.op != Op::kTruncDiv && node.op != Op::kSqrt &&
         node.op != Op::kRsqrt;
}

std::string LoopWriter::Loops(std::span<const NodeId> roots, std::string_view length,
                              const Sink& sink) const {
  if (!vectorised_) {
    expr::Emitter inner = emitter_;
    const std::string element = inner.Emit(roots);
    return Loop(length, element + sink(inner));
  }

  const expr::Graph& graph = *graph_;
  std::map<NodeId, Placed> placed;
  for (std::vector<NodeId> pending(roots.begin(), roots.end()); !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (Knows(id) || !placed.try_emplace(id).second) continue;
    pending.insert(pending.end(), graph[id].args().begin(), graph[id].args().end());
  }

  // Bulk operations come as early as they can, and the rest as late, which needs few buffers.
  int last = 0;
  for (auto& [id, place] : placed) {
    for (const NodeId arg : graph[id].args()) {
      if (!Knows(arg)) place.loop = std::max(place.loop, placed[arg].loop + (IsBulk(arg) ? 1 : 0));
    }
    if (IsBulk(id)) last = std::max(last, place.loop + 1);
  }
  for (auto& [id, place] : placed) {
    if (!IsBulk(id)) place.loop = last;
  }
  const auto use = [&](NodeId id, int loop) {
    if (Knows(id)) return;
    placed[id].last_use = std::max(placed[id].last_use, loop);
    placed[id].loop = std::min(placed[id].loop, loop);
  };
  for (const NodeId root : roots) use(root, last);
  for (const auto& [id, place] : std::views::reverse(placed)) {
    for (const NodeId arg : graph[id].args()) use(arg, place.loop);
  }

  std::string code;
  expr::Emitter outer = emitter_;
  for (int loop = 0; loop <= last; ++loop) {
    expr::Emitter inner = outer;
    std::string element;
    std::string after;
    const auto keep = [&](NodeId id, const std::string& name) {
      code += DeclareBuffer(expr::CType(graph[id].dtype), name);
      element += fmt::format("  {}[i] = {};\n", name, inner.Ref(id));
    };
    for (const auto& [id, place] : placed) {
      if (place.loop != loop) continue;
      const std::string name = fmt::format("b{}", id);
      if (IsBulk(id)) {
        const auto args = graph[id].args();
        keep(args[0], name);
        if (args.size() > 1) keep(args[1], name + "_other");
        after += fmt::format("bulk::{}({}, {}{});\n", expr::Info(graph[id].op).device_name, length,
                             name, args.size() > 1 ? fmt::format(", {}_other", name) : "");
      } else {
        element += inner.Emit({&id, 1});
        if (place.last_use == loop) continue;
        keep(id, name);
      }
      outer.Bind(id, name + "[i]");
    }
    if (loop == last) element += sink(inner);
    code += Loop(length, element) + after;
  }
  return code;
}

}  // namespace kcd::host
