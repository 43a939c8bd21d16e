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
  const std::array out_sizes = {p.batch, p.heads, p.queries, p.value.sizes[kFeature]};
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
  const int sharers = widest > 128 ? 2 : 1;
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
        padded_queries_(CeilDiv(context.problem.queries, kQueryPadding) * kQueryPadding),
        rows_(context.problem.batch * context.problem.heads * padded_queries_),
        terms_(context.plan.Workspace(rows_ * kTermsBytes)),
        shifts_(context.plan.Workspace(rows_ * kShiftBytes)),
        shifted_(context.plan.Workspace(rows_ / 16)),
        sums_(context.plan.Workspace(rows_ * dim_ * 4)) {
    const Problem& p = context.problem;
    PlanBuilder& plan = context.plan;
    sharers_ = p.heads_per_key_head() * Select(p.key_batch_step() == 0, p.batch, 1);
    const SymInt streamed =
        sharers_ * p.queries * ((p.head_dim + p.value_dim) * SizeOf(p.dtype) + dim_ * 4);
    order_ = WorkOrder::Of(p.key.sizes[kBatch], p.key.sizes[kHead],
                           CeilDiv(p.keys, shape.tile.keys), 1, streamed, plan);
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
  kernel.Launch({Max(order.tiles(), 1)}, shape.threads(), shape.SharedBytes(p), mapped);
}

// Also adds the launches that precede the main kernel: those of the maps, and prepare.cuh.
void LaunchMain(const Context& context, const Tensors& t, const QuerySums& sums,
                const Shape& shape) {
  const Problem& p = context.problem;
  const bool deterministic = context.request.deterministic();
  Kernel kernel(context.plan, "attention_backward",
                shape.hopper ? "backward/hopper.cuh" : "backward/portable.cuh");
  const auto input = [&](const PlanTensor& tensor, int rows, int columns) {
    shape.hopper ? kernel.Boxes(tensor.name, tensor, rows)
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

}  // namespace

absl::Status PlanBackward(const Context& context) {
  const Problem& p = context.problem;
  KCD_ASSIGN_OR_RETURN(const Tensors tensors, DeclareTensors(context));
  KCD_ASSIGN_OR_RETURN(const std::vector<WideSums> wide_sums, DeclareCapturedGradients(context));
  const Shape shape = context.ChooseHopper({&p.query, &p.key, &p.value, &tensors.grad_out})
                          ? HopperShape(context)
                          : PortableShape(context);
  const QuerySums sums(context, shape);
  LaunchMain(context, tensors, sums, shape);
  LaunchConvert(context, tensors, sums);
  for (const WideSums& each : wide_sums) LaunchNarrow(context, each);
  return absl::OkStatus();
}

}  // namespace kcd::attention
