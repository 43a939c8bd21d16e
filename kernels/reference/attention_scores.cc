#include "kernels/reference/attention_scores.h"

#include <algorithm>
#include <cfloat>

#include "kernels/expr/derivative.h"

namespace kcd::reference {
namespace {

using expr::NodeId;

std::vector<NodeId> ScoreRoots(const AttentionProblem& problem) {
  std::vector<NodeId> roots = {problem.score};
  if (problem.request.backward()) roots.push_back(problem.slope);
  for (const auto& site : problem.sites) roots.insert(roots.end(), {site.offset, site.slope});
  return roots;
}

}  // namespace

Estimate Estimate::Of(const Bounds& bounds) {
  return bounds.nan ? Estimate{0, kInfinity} : Estimate{bounds.Middle(), bounds.Radius()};
}

absl::Status AttentionProblem::ReadShapes() {
  std::map<std::string, int> ranks = {{"query", 4}, {"key", 4}, {"value", 4}};
  if (request.backward()) ranks.insert({{"out", 4}, {"grad_out", 4}, {"lse", 3}});
  if (request.has_block_mask()) ranks.insert({{"kv_num_blocks", 3}, {"kv_indices", 4}});
  for (const std::string& name : request.captured_gradients()) ranks.emplace(name, -1);
  const v1::Sequences& named = request.sequences();
  ranks.insert({{named.query_starts(), 1},
                {named.query_lengths(), 1},
                {named.key_starts(), 1},
                {named.key_lengths(), 1},
                {named.key_entries(), 1},
                {named.page_table(), 2},
                {named.new_key(), 4},
                {named.new_value(), 4},
                {request.sinks(), 1},
                {request.key_scale(), 2},
                {request.value_scale(), 2}});
  ranks.erase("");
  if (request.value_columns() != 0) ranks.erase("value");
  for (const auto& [name, rank] : ranks) {
    if (!evidence.inputs.contains(name) || (rank >= 0 && Input(name).rank() != rank)) {
      return DataLoss("the artifact does not take `{}` as its request says", name);
    }
  }
  if (request.value_columns() != 0) {
    latent_values_.emplace(Input("key")).sizes[3] = request.value_columns();
  }
  const std::vector<int64_t>& query = Input("query").sizes;
  const std::vector<int64_t>& key = Input("key").sizes;
  std::tie(batch, heads, queries) = std::tie(query[0], query[1], query[2]);
  std::tie(key_batch, key_heads, key_rows) = std::tie(key[0], key[1], key[2]);
  layout = SequenceLayout::Read(evidence);
  for (int64_t b = 0; layout && b < layout->batch(); ++b) {
    keys = std::max(keys, (*layout)[b].keys.length);
  }
  scale = request.has_scale() ? request.scale() : 1 / std::sqrt(static_cast<double>(query[3]));

  const bool is_float8 = Input("query").dtype == DType::kFloat8E4M3;
  dtype = is_float8 ? DType::kBFloat16 : Input("query").dtype;
  roundoff = dtype == DType::kBFloat16 ? 0x1p-8 : dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-24;
  // Over a float8 cache, the weights may be float16 whatever the dtype.
  underflow = dtype == DType::kFloat16 || Input("key").dtype != dtype ? 0x1p-24 : FLT_MIN;
  tf32_error = dtype == DType::kFloat32 && request.allow_tf32() ? 0x1p-9 : 0;
  // The tensor cores' float8 sums are about as coarse as TF32's terms.
  if (is_float8) tf32_error = 0x1p-9;
  formulas.forms = dtype == DType::kFloat32 ? Forms::kNone : Forms::kAll;
  return absl::OkStatus();
}

absl::Status AttentionProblem::Read() {
  KCD_RETURN_IF_ERROR(ReadShapes());
  expr::Graph& graph = formulas.graph;
  expr::Scope& scope = formulas.scope;
  constexpr std::array kNames = {"b", "h", "q_idx", "kv_idx"};
  for (int i = 0; i < 4; ++i) {
    coordinates[i] = graph.Variable(i, DType::kInt64);
    scope.variables.push_back({kNames[i], coordinates[i]});
  }
  raw_score = graph.Variable(4, DType::kFloat32);
  scope.variables.push_back({"score", raw_score, DType::kFloat32});
  const auto compile = [&](expr::Source source, NodeId plain) -> absl::StatusOr<NodeId> {
    KCD_ASSIGN_OR_RETURN(const expr::Program program, expr::Parse(source));
    if (program.empty()) return plain;
    KCD_ASSIGN_OR_RETURN(const expr::TypedNode value,
                         expr::Compiler(graph, scope).CompileExpression(program));
    return graph.Cast(graph[plain].dtype, value.node);
  };
  KCD_ASSIGN_OR_RETURN(mask, compile({"attention.mask_mod", request.mask_mod()}, graph.Bool(true)));
  KCD_ASSIGN_OR_RETURN(score, compile({"attention.score_mod", request.score_mod()}, raw_score));
  if (!request.backward()) return absl::OkStatus();
  slope = expr::Gradients(graph, score, graph.Float(DType::kFloat32, 1), {&raw_score, 1})[0];
  for (const std::string& name : request.captured_gradients()) AddSites(name);
  return absl::OkStatus();
}

// With the tensor made contiguous, a look-up's offset is also that of its gradient.
void AttentionProblem::AddSites(const std::string& name) {
  const int operand =
      std::ranges::find(formulas.scope.tensors, name, &expr::Scope::Tensor::name)->operand;
  View& view = formulas.tensors[operand];
  std::vector<int64_t> strides(view.rank()), at(view.rank());
  int64_t count = 1;
  for (int dim = view.rank(); dim-- > 0; count *= view.sizes[dim]) strides[dim] = count;
  std::string& copy = contiguous_copies_.emplace_back();
  for (int64_t number = 0; number < count; ++number) {
    Unravel(number, view.sizes, at);
    copy += view.memory.substr(view.Offset(at) * view.element_bytes, view.element_bytes);
  }
  view.memory = copy;
  view.strides = std::move(strides);
  expr::Graph& graph = formulas.graph;
  for (const NodeId id : graph.Reachable({&score, 1})) {
    const expr::Node node = graph[id];
    if (node.op != expr::Op::kLoad || graph[node.arg[0]].operand != operand) continue;
    sites.push_back({"grad_" + name, node.arg[1],
                     expr::Gradients(graph, score, graph.Float(DType::kFloat32, 1), {&id, 1})[0]});
  }
}

Estimate AttentionProblem::Dot(const View& a, Position in_a, const View& b, Position in_b) const {
  const int64_t from_a = a.Offset(std::array<int64_t, 4>{in_a[0], in_a[1], in_a[2], 0});
  const int64_t from_b = b.Offset(std::array<int64_t, 4>{in_b[0], in_b[1], in_b[2], 0});
  const int64_t length = a.sizes[3], a_step = a.strides[3], b_step = b.strides[3];
  double sum = 0, magnitude = 0;
  for (int64_t i = 0; i < length; ++i) {
    const double term = a.Load(from_a + i * a_step).f * b.Load(from_b + i * b_step).f;
    sum += term;
    magnitude += std::abs(term);
  }
  return {sum, magnitude * (SumError(length) + tf32_error)};
}

// From the specification in attention/mainloop/dropout.cuh, one draw at a time.
Estimate AttentionProblem::DropoutFactor(Position query, int64_t key) const {
  if (request.dropout() == 0) return {1, 0};
  const auto [b, h, q] = *layout->PlaceOfQuery(query);
  auto z = static_cast<uint64_t>(Input("dropout_seed").Load(0).i);
  z += 0x9e3779b97f4a7c15U * static_cast<uint64_t>((b << 32) + h + 1);
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9U;
  z = (z ^ z >> 27) * 0x94d049bb133111ebU;
  z ^= z >> 31;
  auto x = static_cast<uint32_t>(z + (q & ~8));
  auto y = static_cast<uint32_t>((z >> 32) + (key & ~8));
  for (uint32_t round = 0; round < 7; ++round) {
    const uint64_t product = uint64_t{0xd256d193} * x;
    x = static_cast<uint32_t>(product >> 32) ^ y ^ (round * 0x9e3779b9U);
    y = static_cast<uint32_t>(product);
  }
  const uint32_t draw = ((q & 8) != 0 ? y : x) >> ((key & 8) != 0 ? 16 : 0) & 0xffff;
  const double dropped = std::round(request.dropout() * 0x1p16);
  if (draw < dropped) return {0, 0};
  const double factor = 0x1p16 / (0x1p16 - dropped);
  return {factor, factor * 2 * FLT_EPSILON};
}

Position AttentionProblem::KeyFor(Position query, int64_t key) const {
  return layout->RowOfKey({(*layout->PlaceOfQuery(query))[0], query[1] * key_heads / heads, key});
}

int64_t AttentionProblem::KeysOf(Position query) const {
  const std::optional<Position> place = layout->PlaceOfQuery(query);
  return place ? (*layout)[(*place)[0]].keys.length : 0;
}

double AttentionProblem::Scale(const std::string& name, int64_t b, int64_t key_h) const {
  return name.empty() ? 1 : Input(name).At(std::array{b, key_h}).f;
}

Estimate AttentionProblem::ScaleFor(const std::string& name, Position query) const {
  if (name.empty() || KeysOf(query) == 0) return {1, 0};
  const double value = Scale(name, (*layout->PlaceOfQuery(query))[0], query[1] * key_heads / heads);
  return {value, std::abs(value) * FLT_EPSILON};
}

double AttentionProblem::SinkOf(Position query) const {
  if (request.sinks().empty() || !layout->PlaceOfQuery(query)) return -kInfinity;
  return Input(request.sinks()).At(std::array{query[1]}).f;
}

Scores::Scores(const AttentionProblem& problem)
    : problem_(problem),
      mask_(problem.formulas, {&problem.mask, 1}),
      score_(problem.formulas, ScoreRoots(problem)) {}

Scores::Block Scores::BlockAt(Position query, int64_t key) {
  if (!problem_.request.has_block_mask()) return Block::kPartial;
  const auto& sizes = problem_.request.block_mask().block_size();
  const int64_t tall = sizes.empty() ? 128 : std::max(*sizes.begin(), 1U);
  const int64_t wide = sizes.empty() ? 128 : std::max(*sizes.rbegin(), 1U);
  if (const Position line = {query[0], query[1], query[2] / tall}; line != line_) {
    line_ = line;
    blocks_.assign(problem_.keys / wide + 1, Block::kEmpty);
    const auto& inputs = problem_.evidence.inputs;
    for (const Block kind : {Block::kFull, Block::kPartial}) {
      const std::string prefix = kind == Block::kFull ? "full_" : "";
      const auto counts = inputs.find(prefix + "kv_num_blocks");
      const auto indices = inputs.find(prefix + "kv_indices");
      if (counts == inputs.end() || indices == inputs.end()) continue;
      for (int64_t i = std::min(counts->second.At(line).i, std::ssize(blocks_)); i-- > 0;) {
        const uint64_t block = indices->second.At(std::array{line[0], line[1], line[2], i}).i;
        if (block < blocks_.size()) blocks_[block] = kind;
      }
    }
  }
  return blocks_[key / wide];
}

std::optional<Bounds> Scores::At(Position query, int64_t key) {
  const Block block = BlockAt(query, key);
  if (block == Block::kEmpty) return std::nullopt;
  const Position place = *problem_.layout->PlaceOfQuery(query);
  const auto run = [&](Evaluator& mod) {
    for (int i = 0; i < 4; ++i)
      mod[problem_.coordinates[i]] = Bounds::Of({.i = i < 3 ? place[i] : key});
    mod.Run();
  };
  if (block == Block::kPartial) {
    run(mask_);
    if (mask_[problem_.mask].high.i == 0) return std::nullopt;
  }
  const Estimate raw = problem_.Dot(query_, query, key_, problem_.KeyFor(query, key)) *
                       problem_.ScaleFor(problem_.request.key_scale(), query) *
                       Estimate{problem_.scale, std::abs(problem_.scale) * FLT_EPSILON};
  score_[problem_.raw_score] = Bounds::Around(raw.value, raw.error);
  run(score_);
  Bounds score = score_[problem_.score];
  if (!score.nan && score.high.f == -kInfinity) return std::nullopt;
  if (block == Block::kPartial && mask_[problem_.mask].low.i == 0) score.low.f = -kInfinity;
  return score;
}

}  // namespace kcd::reference
