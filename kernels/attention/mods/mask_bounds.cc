#include "kernels/attention/mods/mask_bounds.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <iterator>
#include <map>
#include <set>

namespace kcd::attention {
namespace {

using expr::NodeId;
using expr::Op;

std::string Literal(int64_t value) {
  return value == expr::Range{}.min ? "-kMax - 1" : fmt::format("{}LL", value);
}

std::string Ends(expr::Range range) {
  return fmt::format("{}, {}", Literal(range.min), Literal(range.max));
}

// The function in interval.cuh for an operation on integers or bools, or "".
std::string_view Rule(const expr::Graph& graph, const expr::Node& node) {
  static const std::map<Op, std::string_view> kRules = {
      {Op::kAdd, "Add"}, {Op::kSub, "Sub"},           {Op::kNeg, "Neg"}, {Op::kMul, "Mul"},
      {Op::kAbs, "Abs"}, {Op::kMin, "Min"},           {Op::kMax, "Max"}, {Op::kMod, "Mod"},
      {Op::kLt, "Lt"},   {Op::kFloorDiv, "FloorDiv"}, {Op::kLe, "Le"},   {Op::kEq, "Eq"},
      {Op::kNe, "Ne"},   {Op::kSelect, "Select"},     {Op::kAnd, "And"}, {Op::kOr, "Or"},
  };
  const auto is_float = [&](NodeId arg) { return IsFloat(graph[arg].dtype); };
  if (std::ranges::any_of(node.args(), is_float)) return "";
  const bool logical = node.dtype == DType::kBool;
  if (node.op == Op::kCast) return logical ? "NonZero" : "Interval";
  if (node.op == Op::kNot && logical) return "Not";
  if (node.op == Op::kXor && logical) return "Ne";
  const auto rule = kRules.find(node.op);
  return rule == kRules.end() ? "" : rule->second;
}

class Writer {
 public:
  Writer(const expr::Graph& graph, const StagedMod& staged)
      : graph_(graph), staged_(staged), emitter_(staged.ElementEmitter()) {}

  std::string Terms(Stage stage, std::string_view type, std::string_view bounds) {
    std::string body;
    int count = 0;
    for (const NodeId id : staged_.Members(stage)) {
      if (IsFloat(graph_[id].dtype)) continue;
      body += fmt::format("    terms[{}] = from.{};\n", count, StagedMod::MemberName(id));
      names_[id] = fmt::format("{}[{}]", bounds, count++);
    }
    return fmt::format(
        "  static constexpr int k{0}Terms = {1};\n"
        "  static void {0}Terms(const MaskMod::{0}& from, long long* terms) {{\n{2}  }}\n",
        type, count, body);
  }

  std::string Over(const expr::TypedNode& mask) {
    std::string body;
    for (const NodeId id : Bounded(mask)) {
      const expr::Node& node = graph_[id];
      if (IsFloat(node.dtype)) continue;
      std::string value = fmt::format("{{{}}}", Ends(node.range));
      if (const std::string_view rule = Rule(graph_, node); !rule.empty()) {
        std::vector<std::string> args;
        for (const NodeId arg : node.args()) args.push_back(Ref(arg));
        value = fmt::format("Fit({}({}), {})", rule, fmt::join(args, ", "),
                            Ends(expr::RangeOf(node.dtype)));
      }
      names_[id] = fmt::format("r{}", id);
      body += fmt::format("    const Interval {} = {};\n", names_[id], value);
    }
    return fmt::format(
        "  struct Result {{ interval::Interval value; interval::Interval faults; }};\n"
        "  static Result Over(const Captures& captures, const MaskMod::Head& head,\n"
        "                     const interval::Interval* rows, const interval::Interval* columns) "
        "{{\n"
        "    using namespace interval;\n{}    return {{{}, {}}};\n  }}\n",
        body, Ref(mask.node), Ref(mask.faults));
  }

 private:
  // The per-position operations that get a bound at run time. Each bound takes dozens of
  // instructions, so in a long mask only those nearest to the result get one.
  std::set<NodeId> Bounded(const expr::TypedNode& mask) const {
    std::set<NodeId> bounded;
    for (std::deque pending = {mask.node, mask.faults};
         !pending.empty() && bounded.size() < kMostOperationsInLine; pending.pop_front()) {
      const NodeId id = pending.front();
      if (staged_.StageFor(id) != Stage::kElement || !bounded.insert(id).second) continue;
      std::ranges::copy(graph_[id].args(), std::back_inserter(pending));
    }
    return bounded;
  }

  std::string Ref(NodeId id) const {
    if (const auto name = names_.find(id); name != names_.end()) return name->second;
    if (staged_.StageFor(id) == Stage::kElement)
      return fmt::format("Interval{{{}}}", Ends(graph_[id].range));
    return fmt::format("Exactly({})", emitter_.Ref(id));
  }

  const expr::Graph& graph_;
  const StagedMod& staged_;
  expr::Emitter emitter_;
  std::map<NodeId, std::string> names_;
};

}  // namespace

std::string MaskBoundsText(const expr::Graph& graph, const StagedMod& staged,
                           const expr::TypedNode& mask) {
  Writer writer(graph, staged);
  std::string text = "struct MaskBounds {\n";
  text += writer.Terms(Stage::kRow, "Row", "rows");
  text += writer.Terms(Stage::kColumn, "Column", "columns");
  text += writer.Over(mask);
  return text + "};\n";
}

}  // namespace kcd::attention
