#include "kernels/attention/backward/backward.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/text.h"
#include "kernels/attention/forward/key_walk.h"

namespace kcd::attention {
namespace {

// A multiple of every kernel's tile of queries.
constexpr int kQueryPadding = 128;
// For each query: its half of a QueryTerms, and its shift.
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

absl::StatusOr<PlanTensor> InputSized(const Pass& pass, const std::string& name, DType dtype,
                                      std::span<const SymInt> sizes) {
  KCD_ASSIGN_OR_RETURN(PlanTensor tensor,
                       OptionalInput(name, dtype, sizes, pass.operands, pass.plan));
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    KCD_RETURN_IF_ERROR(pass.plan.Require(
        tensor.sizes[dim] == sizes[dim],
        fmt::format("`{}` has size {{}} in dimension {}, where the forward pass gives {{}}", name,
                    dim),
        {tensor.sizes[dim], sizes[dim]}));
  }
  return tensor;
}

absl::StatusOr<Tensors> DeclareTensors(const Pass& pass) {
  const Problem& p = pass.problem;
  const std::array out_sizes = {p.batch, p.heads, p.queries, p.value.sizes[kFeature]};
  const auto gradient_of = [&](const PlanTensor& input) {
    return OutputLike("grad_" + input.name, input, input.sizes[kFeature], pass.operands, pass.plan);
  };
  Tensors t;
  KCD_ASSIGN_OR_RETURN(t.out, InputSized(pass, "out", p.dtype, out_sizes));
  KCD_ASSIGN_OR_RETURN(t.lse, InputSized(pass, "lse", DType::kFloat32, p.RowSizes()));
  KCD_ASSIGN_OR_RETURN(t.grad_out, InputSized(pass, "grad_out", p.dtype, out_sizes));
  if (pass.request.return_lse()) {
    KCD_ASSIGN_OR_RETURN(t.grad_lse, InputSized(pass, "grad_lse", DType::kFloat32, p.RowSizes()));
  }
  KCD_ASSIGN_OR_RETURN(t.grad_query, gradient_of(p.query));
  KCD_ASSIGN_OR_RETURN(t.grad_key, gradient_of(p.key));
  KCD_ASSIGN_OR_RETURN(t.grad_value, gradient_of(p.value));
  return t;
}

// Declares and clears each, and tells the mods of it.
absl::Status DeclareCapturedGradients(const Pass& pass) {
  constexpr std::string_view kField = "attention.captured_gradients";
  std::set<std::string_view> seen;
  for (const std::string& name : pass.request.captured_gradients()) {
    const PlanTensor* tensor = pass.mods.CapturedTensor(name);
    if (tensor == nullptr || !IsFloat(tensor->dtype)) {
      return InvalidArgument(
          "{}: {} is not a float tensor for the mods; list one of those. A scalar that needs a "
          "gradient must be a 0-d tensor",
          kField, Quoted(name));
    }
    if (!seen.insert(name).second) return InvalidArgument("{}: `{}` is listed twice", kField, name);
    KCD_ASSIGN_OR_RETURN(
        const PlanTensor gradient,
        TypedOutput("grad_" + name, DType::kFloat32, tensor->sizes, pass.operands, pass.plan));
    const SymInt count = Product(gradient.sizes);
    KCD_RETURN_IF_ERROR(pass.plan.Require(
        count == 0 || LastOffset(gradient) == count - 1,
        fmt::format("`{}` has gaps between its elements; pass a contiguous tensor",
                    gradient.name)));
    pass.plan.Fill(pass.plan.AddressOf(gradient), count, 0);
    KCD_RETURN_IF_ERROR(pass.mods.WantGradient(*tensor, gradient));
  }
  return absl::OkStatus();
}

struct Shape {
  bool hopper;
  // Both head dims, padded alike.
  int dim;
  TileSize tile;
  int threads;
  int shared_bytes;
  int stages = 2;
  // Hopper's alone: dQ goes to the sums through shared memory and TMA.
  bool stages_sums = false;
  // The portable kernel's alone: the width of a warp's piece of dQ.
  int sum_columns = 0;

  int OperandBytes(DType dtype) const {
    return TileBytes(2 * tile.keys + 2 * stages * tile.queries, dim, dtype) +
           stages * tile.queries * (kTermsBytes + (hopper ? kShiftBytes : 0));
  }
};

Shape HopperShape(const Pass& pass) {
  const Problem& p = pass.problem;
  const int widest = std::max(p.head_dim, p.value_dim);
  Shape shape = {.hopper = true,
                 .dim = widest <= 64    ? 64
                        : widest <= 128 ? 128
                                        : 256,
                 .threads = 384};
  shape.tile = {shape.dim == 64 ? 128 : 64, shape.dim == 256 ? 64 : 128};
  shape.stages = pass.plan.Choose("stages", {2, 3});
  shape.stages_sums = shape.dim <= 128 && !pass.request.deterministic() &&
                      pass.plan.Choose("stage_sums", {1, 0}) == 1;
  constexpr int kBarrierBytes = 256;
  shape.shared_bytes = RoundUp(
      shape.OperandBytes(p.dtype) + 2 * TileBytes(shape.tile.keys, shape.tile.queries, p.dtype) +
          (shape.stages_sums ? shape.tile.queries * shape.dim * 4 : 0) + kBarrierBytes,
      1024);
  return shape;
}

Shape PortableShape(const Pass& pass) {
  const Problem& p = pass.problem;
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
    return fits_registers && shape.shared_bytes <= SharedMemoryLimit(pass.plan.target());
  };
  for (const TileSize tile :
       {TileSize{64, 128}, {64, 64}, {32, 64}, {32, 32}, {16, 32}, {16, 16}}) {
    if (take(tile)) break;
  }
  const TileSize largest = shape.tile;
  const auto or_half = [&](const std::string& knob, int size) {
    return pass.plan.Choose(knob, {size, std::max(size / 2, 16)});
  };
  take({or_half("tile_queries", largest.queries), or_half("tile_keys", largest.keys)});
  // The widest pieces that leave no warp idle.
  for (shape.sum_columns = 64; shape.sum_columns > 16; shape.sum_columns -= 16) {
    const int pieces = shape.tile.queries / 16 * (shape.dim / shape.sum_columns);
    if (shape.dim % shape.sum_columns == 0 && pieces >= shape.threads / 32) break;
  }
  return shape;
}

// The workspace of query_sums.cuh.
class QuerySums {
 public:
  QuerySums(const Pass& pass, const Shape& shape)
      : pass_(pass),
        dim_(shape.dim),
        padded_queries_(CeilDiv(pass.problem.queries, kQueryPadding) * kQueryPadding),
        rows_(pass.problem.batch * pass.problem.heads * padded_queries_),
        terms_(pass.plan.Workspace(rows_ * kTermsBytes)),
        shifts_(pass.plan.Workspace(rows_ * kShiftBytes)),
        shifted_(pass.plan.Workspace(rows_ / 16)),
        sums_(pass.plan.Workspace(rows_ * dim_ * 4)) {
    const Problem& p = pass.problem;
    PlanBuilder& plan = pass.plan;
    sharers_ = p.heads_per_key_head() * Select(p.key_batch_step() == 0, p.batch, 1);
    const SymInt streamed =
        sharers_ * p.queries * ((p.head_dim + p.value_dim) * SizeOf(p.dtype) + dim_ * 4);
    order_ = WorkOrder::Of(p.key.sizes[kBatch], p.key.sizes[kHead],
                           CeilDiv(p.keys, shape.tile.keys), 1, streamed, plan);
    margin_ = order_.all_heads;
    if (shape.hopper) {
      // So far apart that the tiles which a chore waits for are seldom still running.
      const SymInt apart =
          order_.section_heads + CeilDiv(2 * plan.SmCount(), order_.tiles_per_head);
      margin_ = Select(order_.tiles_per_head == 0, margin_, Min(margin_, apart));
    }
    tickets_ = plan.Workspace(4);
    progress_ = plan.Workspace(order_.all_heads * 8);
    if (pass.request.deterministic()) {
      const SymInt count = rows_ / 16 * (dim_ / 16);
      turns_ = plan.Workspace(count * 4);
      plan.Fill(*turns_, count, 0);
    }
  }

  // Of the tiles of keys.
  const WorkOrder& order() const { return order_; }
  SymInt padded_queries() const { return padded_queries_; }
  SymInt strips_per_owner() const { return sharers_ * (padded_queries_ / 16); }
  SymInt margin() const { return margin_; }

  void Describe(Kernel& kernel) const {
    const Problem& p = pass_.problem;
    kernel.Include("attention/backward/query_sums.cuh");
    kernel.Constant("kDim", dim_);
    ParameterStruct fields(pass_.plan, "QuerySums<kDim>");
    fields.Pointer("QueryTerms*", "terms", terms_);
    fields.Pointer("float*", "shifts", shifts_);
    fields.Pointer("bool*", "shifted", shifted_);
    fields.Pointer("float4*", "sums", sums_);
    fields.Pointer("unsigned*", "turns", turns_);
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
  const Pass& pass_;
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
  std::optional<v1::Address> turns_;
};

// prepare.cuh says why.
bool WeighsEveryRow(const Pass& pass) {
  return pass.problem.dtype == DType::kFloat32 || !pass.request.captured_gradients().empty();
}

// Follows the launches that make the main kernel's maps, if it is `mapped`.
void LaunchPrepare(const Pass& pass, const Tensors& t, const QuerySums& sums, const Shape& main,
                   bool mapped) {
  const Problem& p = pass.problem;
  WalkShape shape = WalkShape::Default(pass, WalkShape::kGradOut);
  // A block that only reads its rows once needs many others beside it on a multiprocessor.
  shape.tile.queries = std::min(shape.tile.queries, 64);
  if (!WeighsEveryRow(pass)) shape.tile.keys = std::min(shape.tile.keys, 32);
  Kernel kernel(pass.plan, "attention_prepare", "backward/prepare.cuh");
  sums.Describe(kernel);
  shape.Describe(p, kernel);
  // The score mod takes the main kernel's forms, so that it gives the same bits.
  DescribeQueryRows(pass, {.lse = t.lse}, {.no_calls = main.hopper}, kernel);
  kernel.View("out", t.out, p.value_dim);
  kernel.View("grad_out", t.grad_out, p.value_dim);
  kernel.Rows("grad_lse", t.grad_lse);
  kernel.Flag("kWeighEveryRow", WeighsEveryRow(pass));
  kernel.Flag("kMapped", mapped);
  pass.masking.DescribeRemappedMasks(kernel, shape.tile);
  const WorkOrder order = OrderOfQueryTiles(pass, sums.padded_queries() / shape.tile.queries);
  kernel.Order(order);
  kernel.Launch({Max(order.tiles(), 1)}, shape.threads(), shape.SharedBytes(p), mapped);
}

// With the launches that come before it.
void LaunchMain(const Pass& pass, const Tensors& t, const QuerySums& sums, const Shape& shape) {
  const Problem& p = pass.problem;
  const bool deterministic = pass.request.deterministic();
  Kernel kernel(pass.plan, "attention_backward",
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
  pass.DescribeProblem(kernel);
  sums.Describe(kernel);
  pass.mods.WriteBackward(kernel, pass.TileMods(shape.hopper));

  const std::optional<TileMap> map = pass.masking.Map(shape.tile, true);
  Describe(kernel, "map", map);
  Describe(kernel, "map_by_query",
           deterministic ? pass.masking.Map(shape.tile, false) : std::nullopt);
  pass.masking.DescribeMasks(kernel, map, false);
  kernel.Flag("kMapped", map.has_value());
  kernel.Flag("kDeterministic", deterministic);
  kernel.Flag("kWeighEveryRow", WeighsEveryRow(pass));
  LaunchPrepare(pass, t, sums, shape, map.has_value());

  pass.RecordTile(shape.tile);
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
    blocks = Min(blocks, pass.plan.SmCount());
  } else {
    kernel.Constant("kSumColumns", shape.sum_columns);
  }
  kernel.Launch({blocks}, shape.threads, shape.shared_bytes, true);
}

void LaunchConvert(const Pass& pass, const Tensors& t, const QuerySums& sums) {
  Kernel kernel(pass.plan, "attention_convert", "backward/convert.cuh");
  pass.DescribeProblem(kernel);
  sums.Describe(kernel);
  kernel.View("grad_query", t.grad_query, pass.problem.head_dim);
  kernel.Launch({sums.margin() * sums.strips_per_owner() / 4}, 128);
}

}  // namespace

absl::Status PlanBackward(const Pass& pass) {
  const Problem& p = pass.problem;
  KCD_ASSIGN_OR_RETURN(const Tensors tensors, DeclareTensors(pass));
  KCD_RETURN_IF_ERROR(DeclareCapturedGradients(pass));
  const Shape shape = pass.ChooseHopper({&p.query, &p.key, &p.value, &tensors.grad_out})
                          ? HopperShape(pass)
                          : PortableShape(pass);
  const QuerySums sums(pass, shape);
  LaunchMain(pass, tensors, sums, shape);
  LaunchConvert(pass, tensors, sums);
  return absl::OkStatus();
}

}  // namespace kcd::attention
