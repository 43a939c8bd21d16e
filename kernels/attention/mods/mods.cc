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

// Replaces `kv_idx - q_idx` by the variable kDistance. Scores on one diagonal of a fragment then
// share all that is computed from it, which the compiler does not see from the two indices. A lane
// has two scores on most diagonals.
void UseDistance(expr::Graph& graph, expr::TypedNode& score) {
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

// A long mod may hoist only this many terms, since kernels hold them in registers across each call.
constexpr size_t kMostTermsOfLongMod = 32;
constexpr size_t kAnyTerms = std::numeric_limits<size_t>::max();
// The bounds of a mask's integer term take 512 bytes of the 48 KiB that map_tiles.cuh may declare.
constexpr int kMostBoundedTerms = 93;
// The room in a kernel for any spliced score mod's Captures, and for the terms of each stage.
constexpr uint32_t kSplicedCaptureBytes = 128;
constexpr int kSplicedTermBytes = 16;

}  // namespace

absl::Status Mods::Compile(expr::Source score_mod, expr::Source mask_mod, const Operands& captured,
                           bool clamp_indices, const NamedOperands* named) {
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
  if (named != nullptr) {
    for (const PlanTensor& tensor : named->tensors()) {
      KCD_RETURN_IF_ERROR(CheckName(tensor.name));
      captures_.Add(tensor, scope);
    }
    for (const PlanScalar& scalar : named->scalars()) {
      KCD_RETURN_IF_ERROR(CheckName(scalar.name));
      captures_.Add(scalar, scope);
    }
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
  if (has_mask_ && mask_.faults == no_faults) {
    band_ = Band::Find(graph_, mask_.node, [&](auto& scalar) { return captures_.ValueOf(scalar); });
  }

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

// The offset of an element's gradient is that of the element, computed with the gradient's strides.
absl::Status Mods::WantGradient(const PlanTensor& tensor, const PlanTensor& gradient,
                                const v1::Address& sums, bool wide) {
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
  gradients_.push_back(sums);
  if (wide) sum_pointer_ = "double*";
  return absl::OkStatus();
}

bool Mods::MaskDependsOn(Variable variable) const {
  return ((graph_[mask_.node].depends_on | graph_[mask_.faults].depends_on) &
          expr::VariableBit(variable)) != 0;
}

bool Mods::MaskIsLight() const {
  const auto is_costly = [&](NodeId id) {
    return expr::Info(graph_[id].op).header != expr::Header::kBasic &&
           StageOf(graph_[id]) != Stage::kHead;
  };
  return band_ ||
         (AreLight(MaskRoots()) && std::ranges::none_of(graph_.Reachable(MaskRoots()), is_costly));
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
  kernel.Text(band_ ? "using MaskBounds = BandBounds<Captures>;\n"
                    : MaskBoundsText(graph_, StageMask(mask_), mask_));
}

std::vector<NodeId> Mods::WithTable(std::vector<NodeId> values, const Use& use) {
  if (!use.table || !table_) return values;
  std::map<NodeId, NodeId> replacements = table_->in_range;
  // The look-ups that remain keep their clamps, which the padding of a tile needs.
  for (const NodeId id : graph_.Reachable(values)) {
    if (graph_[id].op == Op::kLoad) replacements[id] = id;
  }
  replacements[graph_.Cast(DType::kFloat32, table_->load)] =
      graph_.Variable(kFromTable, DType::kFloat32);
  return graph_.Substitute(values, replacements);
}

std::string Mods::TableHeadText(const Use& use) const {
  constexpr std::string_view kFunction =
      "  static int2 TableHead(const Captures& captures, int b, int h) {{\n{}"
      "    return {{{}, {}}};\n  }}\n";
  if (!use.table || !table_) return fmt::format(kFunction, "", 0, 0);
  expr::Emitter emitter(graph_, {.no_calls = true});
  for (const NodeId id : graph_.Reachable(table_->head)) {
    if (graph_[id].op == Op::kVariable) emitter.Bind(id, graph_[id].operand == kB ? "b" : "h");
  }
  const std::string body = emitter.Emit(table_->head, "    ");
  return fmt::format(kFunction, body, emitter.Ref(table_->head[0]), emitter.Ref(table_->head[1]));
}

void Mods::WriteForward(Kernel& kernel, const Use& use) {
  Score score = {.roots = WithTable({score_.node, score_.faults}, use)};
  const Stage fault_stage = StageOf(graph_[score.roots[1]]);
  score.faults_vary = fault_stage == Stage::kColumn || fault_stage == Stage::kElement;
  score.fields = fmt::format(
      "  static constexpr bool kPresent = {};\n"
      "  static constexpr bool kFaultsVary = {};\n"
      "  struct Result {{ float value; int faults; }};\n{}",
      has_score_mod_, score.faults_vary, TableHeadText(use));
  score.result = [&](const expr::Emitter& emitter) {
    return fmt::format("{}, {}", emitter.Ref(score.roots[0]), emitter.Ref(score.roots[1]));
  };
  WriteBoth(kernel, score, use);
}

void Mods::WriteBackward(Kernel& kernel, const Use& use) {
  std::vector inputs = {score_variable_};
  for (const Site& site : sites_) inputs.push_back(site.load);
  // The slopes, and then the score.
  std::vector values =
      expr::Gradients(graph_, score_.node, graph_.Float(DType::kFloat32, 1), inputs);
  for (NodeId& slope : values) slope = graph_.Cast(DType::kFloat32, slope);
  values.push_back(score_.node);
  values = WithTable(std::move(values), use);

  Score score = {.roots = values, .has_unit_slope = graph_.ConstantValue(values[0]) == 1.0};
  // A site moves if its address changes along a row of a backward kernel's fragments.
  std::string moves = "false";
  for (size_t i = 0; i < sites_.size(); ++i) {
    score.roots.push_back(sites_[i].offset);
    const Stage stage = StageOf(graph_[sites_[i].offset]);
    if (stage == Stage::kRow || stage == Stage::kElement) moves += fmt::format(" || site == {}", i);
  }
  score.fields = fmt::format(
      "  static constexpr bool kPresent = {};\n"
      "  static constexpr bool kUnitSlope = {};\n"
      "  static constexpr int kSites = {};\n"
      "  static constexpr bool Moves(int site) {{ return {}; }}\n"
      "  struct Site {{ float slope; {} address; }};\n"
      "  struct Result {{ float value; float slope; Site sites[kSites + 1]; }};\n{}",
      has_score_mod_, score.has_unit_slope, sites_.size(), moves, sum_pointer_, TableHeadText(use));
  score.result = [&](const expr::Emitter& emitter) {
    std::string sites;
    for (size_t i = 0; i < sites_.size(); ++i) {
      sites += fmt::format("{{{}, captures.gradient{} + {}}}, ", emitter.Ref(values[i + 1]),
                           sites_[i].gradient, emitter.Ref(sites_[i].offset));
    }
    return fmt::format("{}, {}, {{{}}}", emitter.Ref(values.back()), emitter.Ref(values[0]), sites);
  };
  WriteBoth(kernel, score, use);
}

bool Mods::IsLong(const expr::TypedNode& mod) const {
  const auto is_operation = [&](NodeId id) { return !expr::IsLeaf(graph_[id].op); };
  return std::cmp_greater(
      std::ranges::count_if(graph_.Reachable(std::array{mod.node, mod.faults}), is_operation),
      kMostOperationsInLine);
}

// The two passes may choose differently, since a called mod computes what one in line does. Only
// prepare.cuh and the main backward kernel need the same bits, and both get this answer.
bool Mods::ScoreIsLong() const {
  if (IsLong(score_)) return true;
  const auto is_per_score = [&](NodeId id) {
    return !expr::IsLeaf(graph_[id].op) && StageOf(graph_[id]) == Stage::kElement;
  };
  return options_.backward &&
         std::cmp_greater(
             std::ranges::count_if(graph_.Reachable(std::array{score_.node}), is_per_score),
             kMostBackwardOperationsInLine);
}

// A mask must come out alike in every kernel, so it has one form, whose arithmetic is never fused.
StagedMod Mods::StageMask(const expr::TypedNode& mask) const {
  const auto stage = [&](size_t most_terms) {
    return StagedMod(graph_, std::array{mask.node, mask.faults},
                     {.no_calls = true, .in_pieces = IsLong(mask)}, most_terms);
  };
  if (IsLong(mask)) return stage(kMostTermsOfLongMod);
  StagedMod staged = stage(kAnyTerms);
  // These targets let a kernel declare all of the shared memory, which has room for any short mask.
  if (plan_.target().exact) return staged;
  const auto bounded = [&](Stage of) {
    return std::ranges::count_if(staged.Members(of),
                                 [&](NodeId id) { return !IsFloat(graph_[id].dtype); });
  };
  return bounded(Stage::kRow) + bounded(Stage::kColumn) > kMostBoundedTerms ? stage(0) : staged;
}

StagedMod Mods::StageScore(std::span<const NodeId> roots, const Use& use) const {
  const auto follows_score = [this](NodeId id) {
    return (graph_[id].depends_on & expr::VariableBit(kScore)) != 0;
  };
  expr::EmitOptions options = {
      .no_calls = use.no_calls, .in_pieces = ScoreIsLong(), .fused = follows_score};
  if (options_.approximate) options.approximate = follows_score;
  return StagedMod(graph_, roots, options, options.in_pieces ? kMostTermsOfLongMod : kAnyTerms);
}

ParameterStruct Mods::MaskCaptures(bool with_mask) const {
  ParameterStruct captures(plan_, "Captures");
  captures.Pointer("int*", "fault",
                   plan_.HasFaults() ? std::optional(plan_.FaultWord()) : std::nullopt);
  if (with_mask && band_) {
    captures.Int32("band_first", band_->first);
    captures.Int32("band_end", band_->end);
  } else if (with_mask) {
    captures_.AddMembers(graph_, MaskRoots(), captures);
  }
  return captures;
}

void Mods::WriteMask(Kernel& kernel) const {
  const ParameterStruct captures = MaskCaptures(true);
  kernel.SecondParameter(captures);
  kernel.Text(captures.Declaration());
  WriteMaskMod(kernel, true);
}

void Mods::WriteMaskMod(Kernel& kernel, bool with_mask) const {
  kernel.Include("device/scalar.cuh");
  kernel.Text(
      "inline void ReportFaults(const Captures& captures, int faults) {\n"
      "  if (faults != 0) *captures.fault = __ffs(faults);\n}\n");
  kernel.Flag("kMaskIsBand", with_mask && band_);
  if (with_mask && band_) {
    kernel.Include("attention/mods/band.cuh");
    kernel.Text("using MaskMod = BandMask<Captures>;\n");
    return;
  }
  const expr::TypedNode& mask = with_mask ? mask_ : no_mask_;
  const std::vector roots = {mask.node, mask.faults};
  kernel.Text(
      ModText("MaskMod", roots, StageMask(mask),
              fmt::format("  static constexpr bool kLight = {};\n"
                          "  static constexpr bool kShort = {};\n"
                          "  static constexpr bool kHasCostlyTerms = {};\n"
                          "  struct Result {{ bool value; int faults; }};\n",
                          AreLight(roots), !with_mask || MaskIsLight(), HaveCostlyTerms(roots)),
              [&](const expr::Emitter& emitter) {
                return fmt::format("static_cast<bool>({}), {}", emitter.Ref(mask.node),
                                   emitter.Ref(mask.faults));
              }));
}

bool Mods::MaySplice(const StagedMod& staged, const Use& use) const {
  const auto fits = [&](Stage stage) {
    int bytes = 0;
    for (const NodeId id : staged.Members(stage)) {
      const int size = SizeOf(graph_[id].dtype);
      bytes = RoundUp(bytes, size) + size;
    }
    return bytes <= kSplicedTermBytes;
  };
  // The C++ compiler shares look-ups among neighbouring scores, which saves the forward pass a
  // fifth of its time.
  const bool looks_up_by_key =
      std::ranges::any_of(graph_.Reachable({&score_.node, 1}), [&](NodeId id) {
        return graph_[id].op == Op::kLoad && StageOf(graph_[id]) != Stage::kHead &&
               StageOf(graph_[id]) != Stage::kRow;
      });
  if (looks_up_by_key && !options_.backward) return false;
  return use.no_calls && score_.node != score_variable_ && !use.table && sites_.empty() &&
         !ScoreIsLong() && fits(Stage::kHead) && fits(Stage::kRow) && fits(Stage::kColumn);
}

void Mods::WriteBoth(Kernel& kernel, const Score& score, const Use& use) const {
  kernel.Flag("kHasTable", use.table.has_value());
  kernel.Type("TableElement", use.table ? use.table->dtype : DType::kBFloat16);
  kernel.Text("struct NoTable { float operator()(int) const { return 0; } };\n");
  ParameterStruct of_mask = MaskCaptures(use.with_mask);
  ParameterStruct captures = of_mask;
  captures_.AddMembers(graph_, score.roots, captures);
  if (use.table && table_) {
    captures_.AddMembers(graph_, table_->head, captures);
    plan_.Setting("table", fmt::format("`{}` is loaded in tiles", use.table->name));
    kernel.Boxes("table", *use.table, use.table_queries, /*ragged=*/false);
    kernel.params().Array("int", "table_ends", 4,
                          std::array{use.table->sizes[kBatch] - 1, use.table->sizes[kHead] - 1});
  }
  for (size_t i = 0; i < gradients_.size(); ++i) {
    captures.Pointer(sum_pointer_, fmt::format("gradient{}", i), gradients_[i]);
  }

  const StagedMod staged = StageScore(score.roots, use);
  const std::string text = ModText("ScoreMod", score.roots, staged, score.fields, score.result);
  if (MaySplice(staged, use) && captures.Size() <= kSplicedCaptureBytes) {
    captures.PadTo(kSplicedCaptureBytes);
    of_mask.PadTo(kSplicedCaptureBytes);
    kernel.Routines(expr::Includes(graph_), captures.Declaration() + text,
                    "mods/score_routines.cuh");
    kernel.Include("attention/mods/spliced_score.cuh");
  }
  kernel.SecondParameter(captures);
  kernel.Text(captures.Declaration(), of_mask.Declaration());
  WriteMaskMod(kernel, use.with_mask);
  kernel.Text(text, fmt::format("using ScoreMod = SplicedScore<Captures, {}, {}>;\n",
                                score.faults_vary, score.has_unit_slope));
}

std::string Mods::ModText(std::string_view name, std::span<const NodeId> roots,
                          const StagedMod& staged, std::string_view fields,
                          const std::function<std::string(const expr::Emitter&)>& result) const {
  const bool scores = name == "ScoreMod";
  expr::Emitter emitter = staged.ElementEmitter();
  if (scores) emitter.NoteProduct(score_variable_, "product", "scale");
  const std::string body = (scores ? "    const float score = op::Mul(product, scale);\n" : "") +
                           emitter.Emit(roots, "    ");
  return fmt::format(
      "struct {} {{\n{}{}"
      "  static Result At(const Captures& captures, const Head& head, const Row& row,\n"
      "                   const Column& column{}) {{\n{}    return {{{}}};\n  }}\n}};\n",
      name, staged.EarlyStages(), fields,
      scores ? ", int distance, float product, float scale, float from_table" : "", body,
      result(emitter));
}

}  // namespace kcd::attention
