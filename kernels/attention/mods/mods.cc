#include "kernels/attention/mods/mods.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "kernels/attention/mods/mask_bounds.h"
#include "kernels/expr/derivative.h"

namespace kcd::attention {
namespace {

using expr::NodeId;
using expr::Op;

absl::Status CheckName(const std::string& name) {
  for (const char* taken : {"score", "b", "h", "q_idx", "kv_idx"}) {
    if (name == taken) {
      return InvalidArgument("an operand cannot be named `{}`, which mods use; rename it", name);
    }
  }
  return absl::OkStatus();
}

constexpr int kLastIndex = (1 << 30) - 1;

NodeId IndexVariable(expr::Graph& graph, Variable number) {
  return graph.Variable(number, DType::kInt32, {0, kLastIndex});
}

// Scores on one diagonal of a fragment then share all that follows from their relative position,
// which the compiler does not see from the two indices. A lane has two scores on most diagonals.
void UseDistance(expr::Graph& graph, expr::Value& score) {
  const NodeId query = IndexVariable(graph, kQueryIndex);
  const NodeId key = IndexVariable(graph, kKeyIndex);
  const NodeId distance = graph.Variable(kDistance, DType::kInt32, {-kLastIndex, kLastIndex});
  const std::vector roots =
      graph.Substitute(std::array{score.node, score.faults},
                       {{graph.Apply(Op::kSub, {key, query}), distance},
                        {graph.Apply(Op::kSub, {query, key}), graph.Apply(Op::kNeg, {distance})}});
  score.node = roots[0];
  score.faults = roots[1];
}

// A mask must come out alike in every kernel, so it has one form, whose arithmetic is never fused.
expr::EmitOptions MaskOptions() { return {.no_calls = true}; }

}  // namespace

absl::Status Mods::Compile(expr::Source score_mod, expr::Source mask_mod, const Operands& captured,
                           bool clamp_indices) {
  KCD_ASSIGN_OR_RETURN(const expr::Program score_program, expr::Parse(score_mod));
  KCD_ASSIGN_OR_RETURN(const expr::Program mask_program, expr::Parse(mask_mod));

  expr::Scope scope = {.clamp_indices = clamp_indices};
  for (const auto& [name, number] :
       {std::pair{"b", kB}, std::pair{"h", kH}, std::pair{"q_idx", kQueryIndex},
        std::pair{"kv_idx", kKeyIndex}}) {
    scope.variables.push_back({name, IndexVariable(graph_, number)});
  }
  score_variable_ = graph_.Variable(kScore, DType::kFloat32);
  const auto admit = [&](const std::string& name) {
    if (!score_program.Reads(name) && !score_program.LooksUp(name) && !mask_program.Reads(name) &&
        !mask_program.LooksUp(name)) {
      plan_.Warn(fmt::format("no mod uses `{}`; remove it from the request", name));
    }
    return CheckName(name);
  };
  for (const TensorSpec& tensor : captured.tensors) {
    KCD_RETURN_IF_ERROR(admit(tensor.name));
    captures_.Add(tensors_.emplace_back(plan_.Input(tensor)), scope);
  }
  for (const ScalarSpec& scalar : captured.scalars) {
    KCD_RETURN_IF_ERROR(admit(scalar.name));
    captures_.Add(plan_.Scalar(scalar), scope);
  }

  // The mask comes first, so that the kernel that maps it is the same under every score mod.
  expr::Compiler compiler(graph_, scope);
  const NodeId no_faults = graph_.Int(DType::kInt32, 0);
  mask_ = no_mask_ = {.node = graph_.Bool(true), .faults = no_faults};
  if (!mask_program.empty()) {
    KCD_ASSIGN_OR_RETURN(mask_, compiler.CompileExpression(mask_program));
    if (mask_.dtype != DType::kBool) {
      return mask_mod.Error(
          mask_program.terms.back().offset,
          fmt::format("a mask mod must give a bool, and this gives {}; compare it, as in `x != 0`",
                      Name(mask_.dtype)));
    }
  }
  has_mask_ = mask_.node != graph_.Bool(true) || mask_.faults != no_faults;

  scope.variables.push_back({"score", score_variable_, DType::kFloat32});
  score_ = {.node = score_variable_, .faults = no_faults};
  if (!score_program.empty()) {
    KCD_ASSIGN_OR_RETURN(score_, compiler.CompileExpression(score_program));
    if (score_.dtype == DType::kBool) {
      plan_.Warn(
          fmt::format("{} gives a bool, which is used as a score of 0 or 1 and masks nothing; "
                      "was it meant to be the mask_mod?",
                      score_mod.field));
    }
    score_.node = graph_.Cast(DType::kFloat32, score_.node);
    UseDistance(graph_, score_);
  }
  has_score_mod_ = score_.node != score_variable_ || score_.faults != no_faults;
  captures_.AddFaults(compiler.faults());
  return absl::OkStatus();
}

const PlanTensor* Mods::CapturedTensor(std::string_view name) const {
  const auto found = std::ranges::find(tensors_, name, &PlanTensor::name);
  return found == tensors_.end() ? nullptr : &*found;
}

// An element's gradient lies where the element would, had the tensor the gradient's strides.
absl::Status Mods::WantGradient(const PlanTensor& tensor, const PlanTensor& gradient) {
  expr::Scope unused;
  captures_.Add(gradient, unused);
  std::map<NodeId, NodeId> replacements;
  std::vector<NodeId> loads;
  std::vector<NodeId> offsets;
  for (const NodeId id : graph_.Reachable(std::array{score_.node})) {
    const expr::Node node = graph_[id];
    const auto of_tensor = [&](const expr::Node& leaf) {
      return std::cmp_equal(leaf.operand, tensor.index);
    };
    if (node.op == Op::kStride && of_tensor(node)) {
      replacements[id] = graph_.Capture(Op::kStride, node.dtype, static_cast<int>(gradient.index),
                                        node.dim, node.range);
      if (node.dtype != DType::kInt32) continue;
      KCD_RETURN_IF_ERROR(plan_.Require(
          LastOffset(gradient) <= std::numeric_limits<int32_t>::max(),
          fmt::format("`{0}` is broadcast to over 2^31 elements; pass `{0}` without expanding it",
                      tensor.name)));
    } else if (node.op == Op::kLoad) {
      // A look-up inside an index still reads the tensor itself.
      replacements[id] = id;
      if (!of_tensor(graph_[node.arg[0]])) continue;
      loads.push_back(id);
      offsets.push_back(node.arg[1]);
    }
  }
  offsets = graph_.Substitute(offsets, replacements);
  for (size_t i = 0; i < loads.size(); ++i)
    sites_.push_back({loads[i], offsets[i], gradients_.size()});
  gradients_.push_back(gradient);
  return absl::OkStatus();
}

bool Mods::MaskDependsOn(Variable variable) const {
  return ((graph_[mask_.node].depends_on | graph_[mask_.faults].depends_on) &
          expr::VariableBit(variable)) != 0;
}

bool Mods::MaskIsLight() const {
  const auto is_long = [&](NodeId id) {
    // From here on, the operations take many instructions each.
    return graph_[id].op >= Op::kPow && StageOf(graph_[id]) != Stage::kHead;
  };
  return AreLight(MaskRoots()) && std::ranges::none_of(graph_.Reachable(MaskRoots()), is_long);
}

bool Mods::HaveCostlyTerms(std::span<const NodeId> roots) const {
  return std::ranges::any_of(graph_.Reachable(roots), [&](NodeId id) {
    const expr::Node& node = graph_[id];
    const Stage stage = StageOf(node);
    return (stage == Stage::kRow || stage == Stage::kColumn) &&
           (node.op == Op::kLoad || expr::IsLong(node.op));
  });
}

bool Mods::AreLight(std::span<const NodeId> roots) const {
  constexpr int kMostOperations = 8;
  int operations = 0;
  for (const NodeId id : graph_.Reachable(roots)) {
    const expr::Node& node = graph_[id];
    if (StageOf(node) == Stage::kHead || expr::IsLeaf(node.op)) continue;
    if (node.op == Op::kLoad || SizeOf(node.dtype) == 8) return false;
    ++operations;
  }
  return operations <= kMostOperations;
}

void Mods::WriteForMapping(Kernel& kernel) const {
  WriteMask(kernel);
  kernel.Include("attention/mods/interval.cuh");
  kernel.Text(MaskBoundsText(graph_, StagedMod(graph_, MaskRoots(), MaskOptions()), mask_));
}

void Mods::WriteForward(Kernel& kernel, Use use) const {
  const std::vector roots = {score_.node, score_.faults};
  WriteCommon(kernel, roots, use);
  kernel.Text(ModText("ScoreMod", roots, ScoreOptions(use),
                      fmt::format("  static constexpr bool kPresent = {};\n"
                                  "  static constexpr bool kFaultsVary = {};\n"
                                  "  struct Result {{ float value; int faults; }};\n",
                                  has_score_mod_, StageOf(graph_[score_.faults]) > Stage::kRow),
                      [&](const expr::Emitter& emitter) {
                        return fmt::format("{}, {}", emitter.Ref(roots[0]), emitter.Ref(roots[1]));
                      }));
}

void Mods::WriteBackward(Kernel& kernel, Use use) {
  std::vector inputs = {score_variable_};
  for (const Site& site : sites_) inputs.push_back(site.load);
  std::vector slopes =
      expr::Gradients(graph_, score_.node, graph_.Float(DType::kFloat32, 1), inputs);
  for (NodeId& slope : slopes) slope = graph_.Cast(DType::kFloat32, slope);

  std::vector roots = slopes;
  roots.push_back(score_.node);
  // A site moves if its address changes along a row of a backward kernel's fragments.
  std::string moves = "false";
  for (size_t i = 0; i < sites_.size(); ++i) {
    roots.push_back(sites_[i].offset);
    const Stage stage = StageOf(graph_[sites_[i].offset]);
    if (stage == Stage::kRow || stage == Stage::kElement) moves += fmt::format(" || site == {}", i);
  }
  WriteCommon(kernel, roots, use);
  const std::string fields = fmt::format(
      "  static constexpr bool kPresent = {};\n"
      "  static constexpr bool kUnitSlope = {};\n"
      "  static constexpr int kSites = {};\n"
      "  static constexpr bool Moves(int site) {{ return {}; }}\n"
      "  struct Site {{ float slope; float* address; }};\n"
      "  struct Result {{ float value; float slope; Site sites[kSites + 1]; }};\n",
      has_score_mod_, graph_.ConstantValue(slopes[0]) == 1.0, sites_.size(), moves);
  kernel.Text(
      ModText("ScoreMod", roots, ScoreOptions(use), fields, [&](const expr::Emitter& emitter) {
        std::string sites;
        for (size_t i = 0; i < sites_.size(); ++i) {
          sites += fmt::format("{{{}, captures.gradient{} + {}}}, ", emitter.Ref(slopes[i + 1]),
                               sites_[i].gradient, emitter.Ref(sites_[i].offset));
        }
        return fmt::format("{}, {}, {{{}}}", emitter.Ref(score_.node), emitter.Ref(slopes[0]),
                           sites);
      }));
}

expr::EmitOptions Mods::ScoreOptions(Use use) const {
  const auto follows_score = [this](NodeId id) {
    return (graph_[id].depends_on & expr::VariableBit(kScore)) != 0;
  };
  expr::EmitOptions options = {.no_calls = use.no_calls, .fused = follows_score};
  if (approximate_) options.approximate = follows_score;
  return options;
}

void Mods::WriteCommon(Kernel& kernel, std::vector<NodeId> score_roots, Use use) const {
  kernel.Include("device/scalar.cuh");
  std::vector<NodeId> roots = std::move(score_roots);
  const bool with_gradients = !roots.empty();
  const expr::Value& mask = use.with_mask ? mask_ : no_mask_;
  const std::vector mask_roots = {mask.node, mask.faults};
  std::ranges::copy(mask_roots, std::back_inserter(roots));

  ParameterStruct captures(plan_, "Captures");
  captures.Pointer("int*", "fault",
                   plan_.HasFaults() ? std::optional(plan_.FaultWord()) : std::nullopt);
  captures_.AddMembers(graph_, roots, captures);
  for (size_t i = 0; with_gradients && i < gradients_.size(); ++i) {
    captures.Pointer("float*", fmt::format("gradient{}", i), plan_.AddressOf(gradients_[i]));
  }
  kernel.SecondParameter(captures);
  kernel.Text(
      "inline void ReportFaults(const Captures& captures, int faults) {\n"
      "  if (faults != 0) *captures.fault = __ffs(faults);\n}\n");
  kernel.Text(ModText("MaskMod", mask_roots, MaskOptions(),
                      fmt::format("  static constexpr bool kLight = {};\n"
                                  "  static constexpr bool kShort = {};\n"
                                  "  static constexpr bool kHasCostlyTerms = {};\n"
                                  "  struct Result {{ bool value; int faults; }};\n",
                                  AreLight(mask_roots), !use.with_mask || MaskIsLight(),
                                  HaveCostlyTerms(mask_roots)),
                      [&](const expr::Emitter& emitter) {
                        return fmt::format("static_cast<bool>({}), {}", emitter.Ref(mask.node),
                                           emitter.Ref(mask.faults));
                      }));
}

std::string Mods::ModText(std::string_view name, std::span<const NodeId> roots,
                          const expr::EmitOptions& options, std::string_view fields,
                          const std::function<std::string(const expr::Emitter&)>& result) const {
  const bool scores = name == "ScoreMod";
  const StagedMod staged(graph_, roots, options);
  expr::Emitter emitter = staged.ElementEmitter();
  if (scores) emitter.NoteProduct(score_variable_, "product", "scale");
  const std::string body = (scores ? "    const float score = op::Mul(product, scale);\n" : "") +
                           emitter.Emit(roots, "    ");
  return fmt::format(
      "struct {} {{\n{}{}"
      "  static Result At(const Captures& captures, const Head& head, const Row& row,\n"
      "                   const Column& column{}) {{\n{}    return {{{}}};\n  }}\n}};\n",
      name, staged.EarlyStages(), fields,
      scores ? ", int distance, float product, float scale" : "", body, result(emitter));
}

}  // namespace kcd::attention
