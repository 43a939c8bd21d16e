#include "kernels/attention/mods/staged.h"

#include <fmt/format.h>

namespace kcd::attention {
namespace {

using expr::NodeId;

struct StageNames {
  std::string_view type;
  std::string_view object;
  std::string_view parameters;
};

const StageNames& NamesOf(Stage stage) {
  static const std::map<Stage, StageNames> kNames = {
      {Stage::kHead, {"Head", "head", "int b, int h"}},
      {Stage::kRow, {"Row", "row", "const Head& head, int q_idx"}},
      {Stage::kColumn, {"Column", "column", "const Head& head, int kv_idx"}},
  };
  return kNames.at(stage);
}

}  // namespace

Stage StageOf(const expr::Node& node) {
  const expr::VariableSet rest = node.depends_on & ~(expr::VariableBit(kB) | expr::VariableBit(kH));
  if (rest == 0) return Stage::kHead;
  if (rest == expr::VariableBit(kQueryIndex)) return Stage::kRow;
  return rest == expr::VariableBit(kKeyIndex) ? Stage::kColumn : Stage::kElement;
}

StagedMod::StagedMod(const expr::Graph& graph, std::span<const NodeId> roots,
                     const expr::EmitOptions& options, size_t most_terms)
    : graph_(graph), options_(options) {
  for (const NodeId id : graph.Reachable(roots)) {
    if (graph[id].op == expr::Op::kVariable) variables_.push_back(id);
  }
  if (HandedOn(roots).size() > most_terms) hoists_ = false;
  for (const NodeId id : HandedOn(roots)) members_.at(StageFor(id)).push_back(id);
}

Stage StagedMod::StageFor(NodeId node) const {
  return hoists_ || expr::IsLeaf(graph_[node].op) ? StageOf(graph_[node]) : Stage::kElement;
}

std::set<NodeId> StagedMod::HandedOn(std::span<const NodeId> roots) const {
  std::set<NodeId> handed_on;
  const auto use = [&](NodeId id, Stage by) {
    const expr::Node& node = graph_[id];
    const bool free = node.op == expr::Op::kConstant || expr::IsCapture(node.op);
    if (!free && StageFor(id) != by) handed_on.insert(id);
  };
  for (const NodeId root : roots) use(root, Stage::kElement);
  for (const NodeId id : graph_.Reachable(roots)) {
    for (const NodeId arg : graph_[id].args()) use(arg, StageFor(id));
  }
  return handed_on;
}

std::string StagedMod::EarlyStages() const {
  return EarlyStage(Stage::kHead) + EarlyStage(Stage::kRow) + EarlyStage(Stage::kColumn);
}

expr::Emitter StagedMod::ElementEmitter() const {
  expr::Emitter emitter(graph_, options_);
  for (const Stage stage : {Stage::kHead, Stage::kRow, Stage::kColumn}) BindMembers(stage, emitter);
  BindVariables(Stage::kElement, emitter);
  return emitter;
}

std::string StagedMod::MemberName(NodeId node) { return fmt::format("m{}", node); }

std::string StagedMod::EarlyStage(Stage stage) const {
  expr::Emitter emitter(graph_, options_);
  if (stage != Stage::kHead) BindMembers(Stage::kHead, emitter);
  BindVariables(stage, emitter);
  const std::string body = emitter.Emit(Members(stage), "    ");
  std::string declarations;
  std::string visits;
  std::vector<std::string> values;
  for (const NodeId id : Members(stage)) {
    declarations += fmt::format(" {} {};", expr::CType(graph_[id].dtype), MemberName(id));
    visits += fmt::format(" visit({});", MemberName(id));
    values.push_back(emitter.Ref(id));
  }
  return fmt::format(
      "  struct {0} {{{1} template <class Visit> void Each(Visit visit) {{{5} }} }};\n"
      "  static {0} At{0}(const Captures& captures, {2}) {{\n{3}    return {{{4}}};\n  }}\n",
      NamesOf(stage).type, declarations, NamesOf(stage).parameters, body, fmt::join(values, ", "),
      visits);
}

void StagedMod::BindMembers(Stage stage, expr::Emitter& emitter) const {
  for (const NodeId id : Members(stage)) {
    emitter.Bind(id, fmt::format("{}.{}", NamesOf(stage).object, MemberName(id)));
  }
}

void StagedMod::BindVariables(Stage stage, expr::Emitter& emitter) const {
  static const std::map<int, const char*> kNames = {{kScore, "score"},
                                                    {kB, "b"},
                                                    {kH, "h"},
                                                    {kQueryIndex, "q_idx"},
                                                    {kKeyIndex, "kv_idx"},
                                                    {kDistance, "distance"},
                                                    {kFromTable, "from_table"}};
  for (const NodeId id : variables_) {
    if (StageOf(graph_[id]) == stage) emitter.Bind(id, kNames.at(graph_[id].operand));
  }
}

}  // namespace kcd::attention
