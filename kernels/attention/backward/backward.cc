#include "kernels/attention/backward/backward.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "kernels/attention/backward/captured_gradients.h"
#include "kernels/attention/backward/shape.h"
#include "kernels/attention/common/splits.h"
#include "kernels/attention/mainloop/key_walk.h"

namespace kcd::attention {
namespace {

struct Tensors {
  PlanTensor out;
  PlanTensor grad_out;
  PlanTensor lse;
  std::optional<PlanTensor> grad_lse;
  PlanTensor grad_query;
  PlanTensor grad_key;
  PlanTensor grad_value;
  std::optional<PlanTensor> grad_sinks;
};

absl::StatusOr<PlanTensor> InputSized(const Context& context, const std::string& name, DType dtype,
                                      std::span<const SymInt> sizes) {
  KCD_ASSIGN_OR_RETURN(PlanTensor tensor,
                       OptionalInput(name, dtype, sizes, context.operands, context.plan));
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    KCD_RETURN_IF_ERROR(context.plan.Require(
        tensor.sizes[dim] == sizes[dim],
        fmt::format("`{}` has size {{}} in dimension {}, where the forward pass gives {{}}", name,
                    dim),
        {tensor.sizes[dim], sizes[dim]}));
  }
  return tensor;
}

absl::StatusOr<Tensors> DeclareTensors(const Context& context) {
  const Problem& p = context.problem;
  std::vector<SymInt> out_sizes = p.RowSizes();
  out_sizes.push_back(p.value.sizes[kFeature]);
  const auto gradient_of = [&](const PlanTensor& input) {
    return OutputLike("grad_" + input.name, input, input.sizes[kFeature], context.operands,
                      context.plan);
  };
  Tensors t;
  KCD_ASSIGN_OR_RETURN(t.out, InputSized(context, "out", p.dtype, out_sizes));
  KCD_ASSIGN_OR_RETURN(t.lse, InputSized(context, "lse", DType::kFloat32, p.RowSizes()));
  KCD_ASSIGN_OR_RETURN(t.grad_out, InputSized(context, "grad_out", p.dtype, out_sizes));
  if (context.request.return_lse()) {
    KCD_ASSIGN_OR_RETURN(t.grad_lse,
                         InputSized(context, "grad_lse", DType::kFloat32, p.RowSizes()));
  }
  KCD_ASSIGN_OR_RETURN(t.grad_query, gradient_of(p.query));
  KCD_ASSIGN_OR_RETURN(t.grad_key, gradient_of(p.key));
  KCD_ASSIGN_OR_RETURN(t.grad_value, gradient_of(p.value));
  if (p.sinks) {
    KCD_ASSIGN_OR_RETURN(t.grad_sinks, TypedOutput("grad_" + p.sinks->name, DType::kFloat32,
                                                   p.sinks->sizes, context.operands, context.plan));
  }
  return t;
}

// Whether each block takes all of a head's keys. For several tiles, it must visit every query with
// each, and the heads must come out about even among the multiprocessors.
bool SeesAllKeys(const Context& context, const Shape& shape) {
  const Problem& p = context.problem;
  if (p.sequences) return false;
  const SymInt tiles = CeilDiv(p.keys, shape.tile.keys);
  SymBool sees = tiles == 1;
  if (shape.sums_apart && !context.masking.MasksAnything() && !context.request.batch_invariant()) {
    const SymInt owners = p.key.sizes[kBatch] * p.key.sizes[kHead];
    // What all the blocks come back to with each tile then stays in the L2 cache.
    constexpr int kCachedBytes = 192 << 10;
    const int row_bytes = 4 * shape.dim + 2 * (p.head_dim + p.value_dim);
    const SymBool is_short = p.batch * p.heads * p.queries <= kCachedBytes / row_bytes * owners;
    const SymInt rounds = CeilDiv(owners, kUsualSmCount) * tiles;
    const SymBool is_even = 8 * rounds <= 9 * CeilDiv(owners * tiles, kUsualSmCount);
    sees = sees || (tiles > 1 && is_short && is_even);
  }
  return sees.Decide("one block takes all of a head's keys");
}

// The workspaces of query_sums.cuh and key_parts.cuh, and the order of work, which suits both.
class Sums {
 public:
  Sums(const Context& context, const Shape& shape)
      : context_(context),
        shape_(shape),
        sees_all_keys_(SeesAllKeys(context, shape)),
        // With sequences, the fewest registers are too few for the epilogue warps.
        has_epilogue_(shape.hopper && !sees_all_keys_ &&
                      !(shape.rounds_weights && context.index != nullptr)),
        padded_queries_(context.index != nullptr
                            ? context.index->query_pieces()->capacity * kQueryPadding
                            : CeilDiv(context.problem.queries, kQueryPadding) * kQueryPadding),
        rows_((context.index != nullptr ? 1 : context.problem.batch) * context.problem.heads *
              padded_queries_),
        terms_(context.plan.Workspace(rows_ * kTermsBytes)),
        shifts_(context.plan.Workspace(rows_ * kShiftBytes)),
        shifted_(context.plan.Workspace(rows_ / 16)) {
    const Problem& p = context.problem;
    PlanBuilder& plan = context.plan;
    const SequenceIndex* index = context.index;
    sharers_ = p.heads_per_key_head();
    if (index == nullptr) sharers_ = sharers_ * Select(p.key_batch_step() == 0, p.batch, 1);
    const SymInt streamed =
        sharers_ * p.queries * ((p.head_dim + p.value_dim) * SizeOf(p.dtype) + shape.dim * 4);
    const bool is_masked = context.masking.MasksAnything();
    SymInt summed_rows = rows_;
    if (index != nullptr) {
      order_ = WorkOrder::Of(1, p.key.sizes[kHead], index->key_pieces()->capacity, 1, streamed,
                             false, plan);
    } else {
      const SymInt tiles = CeilDiv(p.keys, shape.tile.keys);
      const SymInt owners = p.key.sizes[kBatch] * p.key.sizes[kHead];
      if (!context.request.batch_invariant())
        parts_ = ChooseSplits({.tiles = owners * tiles,
                               .steps = sharers_ * CeilDiv(p.queries, shape.tile.queries),
                               .slots = plan.SmCount(),
                               .is_uneven = is_masked,
                               .parts_in_step = shape.tile.queries * (shape.hopper ? 3 : 8) / 8});
      if (sees_all_keys_) parts_ = Select(tiles > 1, 1, parts_);
      order_ = WorkOrder::Of(p.key.sizes[kBatch], p.key.sizes[kHead], tiles * parts_, 1, streamed,
                             is_masked, plan);
      if (sees_all_keys_) {
        order_.section_heads = 1;
        tiles_of_ticket_ = tiles;
        summed_rows =
            Select(tiles > 1, Min(owners, plan.SmCount()) * sharers_ * padded_queries_, 0);
      }
      strips_of_keys_ = tiles * (shape.tile.keys / 16);
      split_strips_ = Select(parts_ > 1, owners * strips_of_keys_, 0);
    }
    sums_ = plan.Workspace(summed_rows * shape.dim * 4);
    key_parts_ =
        plan.Workspace(split_strips_ * parts_ * (shape.key_columns + shape.value_columns) * 64);
    margin_ = order_.all_heads;
    if (has_epilogue_) {
      // The margin is so wide that the tiles which an epilogue warp waits for are seldom still
      // running.
      const SymInt apart =
          order_.section_heads + CeilDiv(2 * plan.SmCount(), order_.tiles_per_head);
      // Beside a tile of few steps, their work would take the longer.
      margin_ = Select(order_.tiles_per_head == 0 || p.keys < 512, margin_, Min(margin_, apart));
    }
    tickets_ = plan.Workspace(4);
    progress_ = plan.Workspace(order_.all_heads * 8);
    if (p.sinks) sink_gradients_ = plan.Workspace(rows_ / 16 * 4);
    if (context.request.deterministic() && !sees_all_keys_) {
      const SymInt count = rows_ / 16 * (shape.dim / 16);
      semaphores_ = plan.Workspace(count * 4);
      plan.Fill(*semaphores_, count, 0);
    }
  }

  // The order in which blocks take the tiles of keys.
  const WorkOrder& order() const { return order_; }
  // A block of Hopper's takes so many of those at a time.
  SymInt tiles_of_ticket() const { return tiles_of_ticket_; }
  SymInt padded_queries() const { return padded_queries_; }
  SymInt strips_per_owner() const { return sharers_ * (padded_queries_ / 16); }
  // How many of convert.cuh's warps take a strip of dQ, and how many 16 columns of dK or dV.
  SymInt query_warps() const { return sees_all_keys_ ? 0 : margin_ * strips_per_owner(); }
  SymInt key_warps() const {
    return split_strips_ * ((shape_.key_columns + shape_.value_columns) / 16);
  }

  // A float for each strip, if there are sinks.
  const std::optional<v1::Address>& sink_gradients() const { return sink_gradients_; }

  // Gives `kernel` what places.cuh needs beyond Context::DescribeProblem, except for `key_pieces`.
  void Describe(Kernel& kernel) const {
    const Problem& p = context_.problem;
    kernel.Include("attention/backward/query_sums.cuh");
    kernel.Constant("kDim", shape_.dim);
    kernel.Constant("kKeyColumns", shape_.key_columns);
    kernel.Constant("kValueColumns", shape_.value_columns);
    kernel.Flag("kSeesAllKeys", sees_all_keys_);
    kernel.Flag("kHasEpilogue", has_epilogue_);
    ParameterStruct fields(context_.plan, "QuerySums<kDim>");
    fields.Pointer("QueryTerms*", "terms", terms_);
    fields.Pointer("float*", "shifts", shifts_);
    fields.Pointer("bool*", "shifted", shifted_);
    fields.Pointer("float4*", "sums", sums_);
    fields.Pointer("unsigned*", "semaphores", semaphores_);
    fields.Pointer("unsigned*", "tickets", tickets_);
    fields.Pointer("Progress*", "progress", progress_);
    fields.Int32("heads", p.heads);
    fields.Int32("padded_queries", padded_queries_);
    fields.Uint32("key_heads", order_.heads);
    fields.Uint32("heads_per_key_head", p.heads_per_key_head());
    fields.Uint32("sharers", sharers_);
    fields.Uint32("owners", order_.all_heads);
    fields.Uint32("margin", margin_);
    kernel.params().Struct("query_sums", fields);
    kernel.params().Pointer("float4*", "key_parts", key_parts_);
    kernel.params().Uint32("parts", parts_);
    kernel.params().Uint32("strips_of_keys", strips_of_keys_);
    context_.DescribeQueryPieces(kernel);
  }

 private:
  const Context& context_;
  const Shape& shape_;
  bool sees_all_keys_;
  bool has_epilogue_;
  SymInt padded_queries_;
  SymInt rows_;
  v1::Address terms_;
  v1::Address shifts_;
  v1::Address shifted_;
  v1::Address sums_;
  SymInt sharers_;
  WorkOrder order_;
  SymInt margin_;
  // So many blocks share each tile of keys.
  SymInt parts_ = 1;
  SymInt tiles_of_ticket_ = 1;
  // Those of one head, and those of all heads that have several parts.
  SymInt strips_of_keys_;
  SymInt split_strips_;
  v1::Address key_parts_;
  v1::Address tickets_;
  v1::Address progress_;
  std::optional<v1::Address> semaphores_;
  std::optional<v1::Address> sink_gradients_;
};

// Whether prepare.cuh recomputes every row's softmax, for the accuracy that its header explains.
bool WeighsEveryRow(const Context& context) {
  return context.problem.dtype == DType::kFloat32 || context.mods.HasGradientAlongRows();
}

// If the main kernel is `mapped`, the launches that make its maps must already be in the plan.
void LaunchPrepare(const Context& context, const Tensors& t, const Sums& sums, const Shape& main,
                   bool mapped) {
  const Problem& p = context.problem;
  WalkShape shape = WalkShape::Default(context, WalkShape::kGradOut);
  // A block that only reads its rows once needs many others beside it on a multiprocessor.
  shape.tile.queries = std::min(shape.tile.queries, 64);
  if (!WeighsEveryRow(context)) shape.tile.keys = std::min(shape.tile.keys, 32);
  Kernel kernel(context.plan, "attention_prepare", "backward/prepare.cuh");
  sums.Describe(kernel);
  shape.Describe(p, kernel);
  // The score mod takes the main kernel's forms, so that it gives the same bits.
  DescribeQueryRows(context, {.lse = t.lse}, {.no_calls = main.hopper}, kernel);
  kernel.View("out", t.out, p.value_dim);
  kernel.View("grad_out", t.grad_out, p.value_dim);
  kernel.View("grad_query", t.grad_query, p.head_dim);
  kernel.Rows("grad_lse", t.grad_lse);
  kernel.Flag("kWeighEveryRow", WeighsEveryRow(context));
  kernel.Flag("kMapped", mapped);
  context.masking.DescribeRemappedMasks(kernel, shape.tile);
  const WorkOrder order = OrderOfQueryTiles(context, sums.padded_queries() / shape.tile.queries);
  kernel.Order(order);
  kernel.params().Pointer("float*", "sink_gradients", sums.sink_gradients());
  kernel.Launch({Max(order.tiles(), 1)}, shape.threads(), shape.SharedBytes(p),
                mapped || p.sequences);
}

// Also adds the launches that precede the main kernel: those of the maps, and prepare.cuh.
void LaunchMain(const Context& context, const Tensors& t, const Sums& sums, const Shape& shape) {
  const Problem& p = context.problem;
  const bool deterministic = context.request.deterministic();
  Kernel kernel(context.plan, "attention_backward",
                shape.hopper ? "backward/hopper.cuh" : "backward/portable.cuh");
  const bool ragged = p.sequences != nullptr;
  const auto describe = [&](const PlanTensor& tensor, int rows, int columns) {
    shape.hopper ? kernel.Boxes(tensor.name, tensor, rows, ragged)
                 : kernel.View(tensor.name, tensor, columns);
  };
  describe(p.query, shape.tile.queries, p.head_dim);
  describe(p.key, shape.tile.keys, p.head_dim);
  describe(p.value, shape.tile.keys, p.value_dim);
  describe(t.grad_out, shape.tile.queries, p.value_dim);
  describe(t.grad_key, 16, p.head_dim);
  describe(t.grad_value, 16, p.value_dim);
  kernel.View("grad_query", t.grad_query, p.head_dim);
  context.DescribeProblem(kernel);
  context.DescribeDropout(kernel);
  sums.Describe(kernel);
  if (p.sequences) Describe(kernel, "key_pieces", context.index->key_pieces());
  Mods::Use mods = context.TileMods(shape.hopper);
  mods.table = shape.table;
  mods.table_queries = shape.tile.queries;
  context.mods.WriteBackward(kernel, mods);

  const std::optional<TileMap> map = context.masking.Map(shape.tile, true);
  Describe(kernel, "map", map);
  Describe(kernel, "map_by_query",
           deterministic ? context.masking.Map(shape.tile, false) : std::nullopt);
  context.masking.DescribeMasks(kernel, map, false);
  kernel.Flag("kMapped", map.has_value());
  kernel.Flag("kDeterministic", deterministic);
  kernel.Flag("kWeighEveryRow", WeighsEveryRow(context));
  LaunchPrepare(context, t, sums, shape, map.has_value());

  context.RecordTile(shape.tile);
  shape.Describe(kernel);
  const WorkOrder& order = sums.order();
  kernel.Order(order);
  SymInt blocks = order.tiles();
  if (shape.hopper) {
    kernel.params().Uint32("strips_per_tile",
                           CeilDiv(sums.strips_per_owner(), order.tiles_per_head));
    kernel.params().Uint32("tiles_of_ticket", sums.tiles_of_ticket());
    blocks = Min(blocks / sums.tiles_of_ticket(), context.plan.SmCount());
  }
  kernel.Launch({blocks}, shape.threads, shape.shared_bytes, true);
}

void LaunchConvert(const Context& context, const Tensors& t, const Sums& sums) {
  Kernel kernel(context.plan, "attention_convert", "backward/convert.cuh");
  context.DescribeProblem(kernel);
  sums.Describe(kernel);
  kernel.View("grad_query", t.grad_query, context.problem.head_dim);
  kernel.View("grad_key", t.grad_key, context.problem.head_dim);
  kernel.View("grad_value", t.grad_value, context.problem.value_dim);
  kernel.params().Uint32("query_warps", sums.query_warps());
  kernel.params().Uint32("key_warps", sums.key_warps());
  kernel.Launch({CeilDiv(sums.query_warps() + sums.key_warps(), 4)}, 128, 0, true);
}

void LaunchSumSinks(const Context& context, const PlanTensor& gradient, const Sums& sums) {
  Kernel kernel(context.plan, "attention_sum_sinks", "backward/sum_sinks.cuh");
  context.DescribeProblem(kernel);
  sums.Describe(kernel);
  kernel.params().Pointer("const float*", "sink_gradients", sums.sink_gradients());
  kernel.Heads("grad_sinks", gradient);
  kernel.params().Int32("batch", context.problem.batch);
  kernel.Launch({context.problem.heads}, 512);
}

absl::Status LaunchIndex(const Context& context, const Tensors& t, const Shape& shape) {
  SequenceIndex& index = *context.index;
  index.CutQueries(kQueryPadding, false);
  index.CutKeys(shape.tile.keys);
  index.FillQueryRows(t.grad_query);
  index.FillKeyRows(t.grad_key);
  index.FillKeyRows(t.grad_value);
  index.Launch();
  // The sums see one sequence, as long as all the pieces together.
  const SymInt rows = index.query_pieces()->capacity * kQueryPadding;
  return RequireWithinLimits({1, context.problem.heads, rows, 0}, context.plan);
}

absl::StatusOr<Shape> ChooseShape(const Context& context, const Tensors& t) {
  const Problem& p = context.problem;
  std::string obstacle =
      context.HopperObstacle({&p.query, &p.key, &p.value, &t.grad_out, &t.grad_key, &t.grad_value});
  if (obstacle.empty() && p.has_wide_heads()) obstacle = "a head dim is past 256";
  if (context.ChooseHopper(obstacle)) return HopperShape(context);
  Shape shape = PortableShape(context);
  if (shape.shared_bytes <= SharedMemoryLimit(context.plan.target())) return shape;
  return InvalidArgument(
      "{} has too little shared memory for the backward pass in {} at head dim {}; use float16 or "
      "bfloat16",
      context.plan.target().Name(), Name(p.dtype), std::max(p.head_dim, p.value_dim));
}

}  // namespace

absl::Status PlanBackward(const Context& context) {
  KCD_ASSIGN_OR_RETURN(const Tensors tensors, DeclareTensors(context));
  KCD_ASSIGN_OR_RETURN(const std::vector<WideSums> wide_sums, DeclareCapturedGradients(context));
  KCD_ASSIGN_OR_RETURN(const Shape shape, ChooseShape(context, tensors));
  if (context.index != nullptr) KCD_RETURN_IF_ERROR(LaunchIndex(context, tensors, shape));
  const Sums sums(context, shape);
  LaunchMain(context, tensors, sums, shape);
  LaunchConvert(context, tensors, sums);
  if (tensors.grad_sinks) LaunchSumSinks(context, *tensors.grad_sinks, sums);
  for (const WideSums& each : wide_sums) LaunchNarrow(context, each);
  return absl::OkStatus();
}

}  // namespace kcd::attention
