#include "kernels/attention/backward/backward.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "kernels/attention/backward/captured_gradients.h"
#include "kernels/attention/mainloop/key_walk.h"

namespace kcd::attention {
namespace {

// A multiple of every kernel's tile of queries.
constexpr int kQueryPadding = 128;
// Each query takes half of a QueryTerms, and one shift.
constexpr int kTermsBytes = 8;
constexpr int kShiftBytes = 4;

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

struct Shape {
  bool hopper;
  // The size to which both head dims are padded.
  int dim;
  TileSize tile;
  int threads;
  int shared_bytes;
  int stages = 2;
  // Whether dQ goes to the sums through shared memory and TMA. Only Hopper's kernel can do that.
  bool stages_sums = false;
  // The width of a warp's piece of dQ in the portable kernel.
  int sum_columns = 0;

  // A multiple of this kernel's tile of queries, and of prepare.cuh's.
  int piece_queries() const { return std::max(tile.queries, 64); }

  int OperandBytes(DType dtype) const {
    return TileBytes(2 * tile.keys + 2 * stages * tile.queries, dim, dtype) +
           stages * tile.queries * (kTermsBytes + (hopper ? kShiftBytes : 0));
  }
};

Shape HopperShape(const Context& context) {
  const Problem& p = context.problem;
  const int widest = std::max(p.head_dim, p.value_dim);
  Shape shape = {.hopper = true,
                 .dim = widest <= 64    ? 64
                        : widest <= 128 ? 128
                                        : 256,
                 .threads = 384};
  shape.tile = {shape.dim == 64 ? 128 : 64, shape.dim == 256 ? 64 : 128};
  shape.stages = context.plan.Choose("stages", {2, 3});
  shape.stages_sums = shape.dim <= 128 && !context.request.deterministic() &&
                      context.plan.Choose("stage_sums", {1, 0}) == 1;
  constexpr int kBarrierBytes = 256;
  shape.shared_bytes = RoundUp(
      shape.OperandBytes(p.dtype) + 2 * TileBytes(shape.tile.keys, shape.tile.queries, p.dtype) +
          (shape.stages_sums ? shape.tile.queries * shape.dim * 4 : 0) + kBarrierBytes,
      1024);
  return shape;
}

Shape PortableShape(const Context& context) {
  const Problem& p = context.problem;
  const bool single = p.dtype == DType::kFloat32;
  const int widest = std::max(p.head_dim, p.value_dim);
  const int sharers = widest > 256 ? 4 : widest > 128 ? 2 : 1;
  Shape shape = {.hopper = false, .dim = RoundUp(widest, 16 * sharers)};
  const auto take = [&](TileSize tile) {
    shape.tile = tile;
    shape.threads = tile.keys / 16 * sharers * 32;
    shape.shared_bytes =
        RoundUp(shape.OperandBytes(p.dtype) + TileBytes(tile.keys, tile.queries, p.dtype),
                single ? 16 : 1024);
    const bool fits_registers = shape.threads <= 256 && (!single || tile.queries <= 32);
    return fits_registers && shape.shared_bytes <= SharedMemoryLimit(context.plan.target());
  };
  for (const TileSize tile :
       {TileSize{64, 128}, {64, 64}, {32, 64}, {32, 32}, {16, 32}, {16, 16}}) {
    if (take(tile)) break;
  }
  const TileSize largest = shape.tile;
  const auto or_half = [&](const std::string& knob, int size) {
    return context.plan.Choose(knob, {size, std::max(size / 2, 16)});
  };
  take({or_half("tile_queries", largest.queries), or_half("tile_keys", largest.keys)});
  // dQ is cut into the widest pieces that leave no warp idle.
  for (shape.sum_columns = 64; shape.sum_columns > 16; shape.sum_columns -= 16) {
    const int pieces = shape.tile.queries / 16 * (shape.dim / shape.sum_columns);
    if (shape.dim % shape.sum_columns == 0 && pieces >= shape.threads / 32) break;
  }
  return shape;
}

// The workspace of query_sums.cuh.
class QuerySums {
 public:
  QuerySums(const Context& context, const Shape& shape)
      : context_(context),
        dim_(shape.dim),
        padded_queries_(context.index != nullptr
                            ? context.index->query_pieces()->capacity * shape.piece_queries()
                            : CeilDiv(context.problem.queries, kQueryPadding) * kQueryPadding),
        rows_((context.index != nullptr ? 1 : context.problem.batch) * context.problem.heads *
              padded_queries_),
        terms_(context.plan.Workspace(rows_ * kTermsBytes)),
        shifts_(context.plan.Workspace(rows_ * kShiftBytes)),
        shifted_(context.plan.Workspace(rows_ / 16)),
        sums_(context.plan.Workspace(rows_ * dim_ * 4)) {
    const Problem& p = context.problem;
    PlanBuilder& plan = context.plan;
    const SequenceIndex* index = context.index;
    sharers_ = p.heads_per_key_head();
    if (index == nullptr) sharers_ = sharers_ * Select(p.key_batch_step() == 0, p.batch, 1);
    const SymInt streamed =
        sharers_ * p.queries * ((p.head_dim + p.value_dim) * SizeOf(p.dtype) + dim_ * 4);
    order_ = WorkOrder::Of(
        index != nullptr ? 1 : p.key.sizes[kBatch], p.key.sizes[kHead],
        index != nullptr ? index->key_pieces()->capacity : CeilDiv(p.keys, shape.tile.keys), 1,
        streamed, plan);
    margin_ = order_.all_heads;
    if (shape.hopper) {
      // The margin is so wide that the tiles which an epilogue warp waits for are seldom still
      // running.
      const SymInt apart =
          order_.section_heads + CeilDiv(2 * plan.SmCount(), order_.tiles_per_head);
      margin_ = Select(order_.tiles_per_head == 0, margin_, Min(margin_, apart));
    }
    tickets_ = plan.Workspace(4);
    progress_ = plan.Workspace(order_.all_heads * 8);
    if (p.sinks) sink_gradients_ = plan.Workspace(rows_ / 16 * 4);
    if (context.request.deterministic()) {
      const SymInt count = rows_ / 16 * (dim_ / 16);
      semaphores_ = plan.Workspace(count * 4);
      plan.Fill(*semaphores_, count, 0);
    }
  }

  // The order in which blocks take the tiles of keys.
  const WorkOrder& order() const { return order_; }
  SymInt padded_queries() const { return padded_queries_; }
  SymInt strips_per_owner() const { return sharers_ * (padded_queries_ / 16); }
  SymInt margin() const { return margin_; }

  // A float for each strip, if there are sinks.
  const std::optional<v1::Address>& sink_gradients() const { return sink_gradients_; }

  // Gives `kernel` what places.cuh needs beyond Context::DescribeProblem, except for `key_pieces`.
  void Describe(Kernel& kernel) const {
    const Problem& p = context_.problem;
    kernel.Include("attention/backward/query_sums.cuh");
    kernel.Constant("kDim", dim_);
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
    context_.DescribeQueryPieces(kernel);
  }

 private:
  const Context& context_;
  int dim_;
  SymInt padded_queries_;
  SymInt rows_;
  v1::Address terms_;
  v1::Address shifts_;
  v1::Address shifted_;
  v1::Address sums_;
  SymInt sharers_;
  WorkOrder order_;
  SymInt margin_;
  v1::Address tickets_;
  v1::Address progress_;
  std::optional<v1::Address> semaphores_;
  std::optional<v1::Address> sink_gradients_;
};

// Whether prepare.cuh recomputes every row's softmax, for the accuracy that its header explains.
bool WeighsEveryRow(const Context& context) {
  return context.problem.dtype == DType::kFloat32 || !context.request.captured_gradients().empty();
}

// If the main kernel is `mapped`, the launches that make its maps must already be in the plan.
void LaunchPrepare(const Context& context, const Tensors& t, const QuerySums& sums,
                   const Shape& main, bool mapped) {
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
void LaunchMain(const Context& context, const Tensors& t, const QuerySums& sums,
                const Shape& shape) {
  const Problem& p = context.problem;
  const bool deterministic = context.request.deterministic();
  Kernel kernel(context.plan, "attention_backward",
                shape.hopper ? "backward/hopper.cuh" : "backward/portable.cuh");
  const auto input = [&](const PlanTensor& tensor, int rows, int columns) {
    shape.hopper ? kernel.Boxes(tensor.name, tensor, rows, p.sequences != nullptr)
                 : kernel.View(tensor.name, tensor, columns);
  };
  input(p.query, shape.tile.queries, p.head_dim);
  input(p.key, shape.tile.keys, p.head_dim);
  input(p.value, shape.tile.keys, p.value_dim);
  input(t.grad_out, shape.tile.queries, p.value_dim);
  kernel.View("grad_key", t.grad_key, p.head_dim);
  kernel.View("grad_value", t.grad_value, p.value_dim);
  context.DescribeProblem(kernel);
  context.DescribeDropout(kernel);
  sums.Describe(kernel);
  if (p.sequences) Describe(kernel, "key_pieces", context.index->key_pieces());
  context.mods.WriteBackward(kernel, context.TileMods(shape.hopper));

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
  kernel.Constant("kTileQueries", shape.tile.queries);
  kernel.Constant("kTileKeys", shape.tile.keys);
  const WorkOrder& order = sums.order();
  kernel.Order(order);
  SymInt blocks = order.tiles();
  if (shape.hopper) {
    kernel.Constant("kStages", shape.stages);
    kernel.Flag("kStagesSums", shape.stages_sums);
    kernel.View("grad_query", t.grad_query, p.head_dim);
    kernel.params().Uint32("strips_per_tile",
                           CeilDiv(sums.strips_per_owner(), order.tiles_per_head));
    blocks = Min(blocks, context.plan.SmCount());
  } else {
    kernel.Constant("kSumColumns", shape.sum_columns);
  }
  kernel.Launch({blocks}, shape.threads, shape.shared_bytes, true);
}

void LaunchConvert(const Context& context, const Tensors& t, const QuerySums& sums) {
  Kernel kernel(context.plan, "attention_convert", "backward/convert.cuh");
  context.DescribeProblem(kernel);
  sums.Describe(kernel);
  kernel.View("grad_query", t.grad_query, context.problem.head_dim);
  kernel.Launch({sums.margin() * sums.strips_per_owner() / 4}, 128);
}

void LaunchSumSinks(const Context& context, const PlanTensor& gradient, const QuerySums& sums) {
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
  index.CutQueries(shape.piece_queries(), false);
  index.CutKeys(shape.tile.keys);
  index.FillQueryRows(t.grad_query);
  index.FillKeyRows(t.grad_key);
  index.FillKeyRows(t.grad_value);
  index.Launch();
  // The sums see one sequence, as long as all the pieces together.
  const SymInt rows = index.query_pieces()->capacity * shape.piece_queries();
  return RequireWithinLimits({1, context.problem.heads, rows, 0}, context.plan);
}

absl::StatusOr<Shape> ChooseShape(const Context& context, const Tensors& t) {
  const Problem& p = context.problem;
  std::string obstacle = context.HopperObstacle({&p.query, &p.key, &p.value, &t.grad_out});
  if (obstacle.empty() && p.has_wide_heads()) obstacle = "a head dim is past 256";
  if (context.ChooseHopper(obstacle)) return HopperShape(context);
  const Shape shape = PortableShape(context);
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
  const QuerySums sums(context, shape);
  LaunchMain(context, tensors, sums, shape);
  LaunchConvert(context, tensors, sums);
  if (tensors.grad_sinks) LaunchSumSinks(context, *tensors.grad_sinks, sums);
  for (const WideSums& each : wide_sums) LaunchNarrow(context, each);
  return absl::OkStatus();
}

}  // namespace kcd::attention
