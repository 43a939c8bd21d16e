#include "kernels/product/product.h"

#include <array>

#include "kernels/expr/emitter.h"
#include "kernels/ir/cpp_renderer.h"
#include "kernels/product/epilogue.h"

namespace kcd::product {
namespace {

constexpr int kTerms = 64;
constexpr int64_t kLongestSide = (1 << 30) - 1;

enum Dim { kBatch, kSide, kTerm };

constexpr std::string_view kSource = R"({includes}#include "kernels/device/shared_memory.cuh"
#include "kernels/device/tma.cuh"

namespace kcd {{

using Element = {element};
constexpr bool kLeftIsTurned = {left_is_turned};
constexpr bool kRightIsTurned = {right_is_turned};
constexpr int kTileColumns = {columns};
constexpr int kResultPitch = {pitch};
constexpr int kStages = {stages};
constexpr unsigned kBandRows = {band};
constexpr int kEpilogueSteps = {steps};
constexpr int kSharedBytes = {shared_bytes};

namespace epilogue {{
{epilogue_params}
KCD_INLINE void Run(const Params& params, const int32 (&arguments)[4]) {{
{epilogue}}}
}}  // namespace epilogue

{params}
}}  // namespace kcd

#include "kernels/product/hopper.cuh"
)";

struct Shape {
  int columns = 256;
  // The tiles in a band, from top to bottom.
  int band = 16;

  int stages() const { return columns == 256 ? 3 : 5; }
  int SharedBytes() const {
    constexpr int kBarrierBytes = 1024;
    return 2 * (kTileRows * ResultPitch(columns) + stages() * (kTileRows + columns) * kTerms) +
           kBarrierBytes;
  }
};

// `columns` are those of all the products together.
Shape ChooseShape(SymInt batch, SymInt rows, SymInt columns, bool needs_wide_tile,
                  PlanBuilder& plan) {
  const SymInt down = CeilDiv(rows, kTileRows);
  const auto rounds = [&](int width) {
    return CeilDiv(batch * down * CeilDiv(columns, width), kUsualSmCount);
  };
  // A narrow tile reads more for each product, and so takes over half of a wide one's time.
  const bool is_wide =
      needs_wide_tile ||
      (100 * rounds(256) <= 57 * rounds(128)).Decide("wide tiles fill the multiprocessors");
  Shape shape;
  shape.columns =
      needs_wide_tile ? 256 : plan.Choose("tile_columns", {is_wide ? 256 : 128, 256, 128});
  shape.band = plan.Choose("band_rows", {2048, 1024, 4096}) / kTileRows;
  return shape;
}

bool IsTurned(const PlanTensor& operand) { return static_cast<bool>(operand.strides[kTerm] != 1); }

// Its box has `count` rows or columns, or one panel of them if it is turned.
v1::TensorMap MapOf(const PlanTensor& operand, int count, PlanBuilder& plan) {
  const bool turned = IsTurned(operand);
  const auto [inner, outer] = turned ? std::pair(kSide, kTerm) : std::pair(kTerm, kSide);
  const SymBool is_shared = operand.strides[kBatch] == 0;
  v1::TensorMap map;
  *map.mutable_address() = plan.AddressOf(operand);
  map.set_element_bytes(2);
  for (const SymInt size : {operand.sizes[inner], operand.sizes[outer],
                            Select(is_shared, 1, operand.sizes[kBatch]), SymInt(1)}) {
    map.add_sizes(plan.Index(size));
  }
  for (const SymInt stride :
       {operand.strides[outer], Select(is_shared, 8, operand.strides[kBatch]), SymInt(8)}) {
    map.add_strides(plan.Index(2 * stride));
  }
  for (const int size : {kTerms, turned ? kTerms : count, 1, 1}) map.add_box(size);
  map.set_swizzle_bytes(128);
  map.set_l2_promotion_bytes(128);
  return map;
}

// Where in the right operands a tile's halves start. With `start` = tile * step, the first does at
// start + start / run * run, and the second `gap` further on.
struct Halves {
  int step = 0;
  SymInt run = kLongestSide + 1;
  SymInt gap;
  // As for PlanEpilogue.
  int run_in_tile = 0;
};

// The products' run, if a tile holds whole pairs of those, and else 0.
int ShortRun(const fused::Products& products) {
  if (!products.run) return 0;
  const SymInt run = *products.run;
  const bool is_short = (run % 8 == 0 && fused::kLongestShortRun % run == 0)
                            .Decide("two runs of columns share a tile");
  return is_short ? static_cast<int>(run.Specialise()) : 0;
}

Halves FindHalves(const fused::Products& products, int short_run, int columns) {
  const int half = columns / 2;
  if (products.nodes.size() == 1 || short_run != 0)
    return {.step = columns, .gap = half, .run_in_tile = short_run};
  if (!products.run) return {.step = half, .gap = 0, .run_in_tile = half};
  return {half, *products.run, *products.run, half};
}

// How many of an epilogue's steps the 8 multiplying warps take, so that the 3 others finish the
// rest at most `cycles` later.
SymInt HelpedSteps(const Epilogue& epilogue, SymInt cycles) {
  const SymInt unhidden = epilogue.steps - 3 * cycles / epilogue.cycles_of_step;
  return Min((Max(unhidden, 0) + 7) / 11 * 8, epilogue.steps);
}

}  // namespace

absl::Status PlanProduct(fused::Problem& problem, PlanBuilder& plan) {
  const fused::Products& products = *problem.products;
  const PlanTensor& left = products.left;
  const SymInt batch = left.sizes[kBatch], rows = left.sizes[kSide], terms = left.sizes[kTerm];
  const SymInt columns = problem.CountOf(products.dims[2]);
  const SymInt all_columns = columns * std::ssize(products.nodes);
  const int short_run = ShortRun(products);
  const Shape shape = ChooseShape(batch, rows, all_columns, short_run > 64, plan);
  const Halves halves = FindHalves(products, short_run, shape.columns);
  const SymInt tile_rows = CeilDiv(rows, kTileRows);
  const SymInt tile_columns = CeilDiv(all_columns, shape.columns);
  const SymInt tiles = batch * tile_rows * tile_columns;
  KCD_RETURN_IF_ERROR(plan.Require(
      Max(Max(rows, all_columns), Max(terms, tiles)) <= kLongestSide,
      "a product of {} by {} by {} has a side of 2^30 or more, or as many tiles; split it",
      {rows, terms, all_columns}));

  plan.Setting("product_tile", fmt::format("{} rows x {} columns", kTileRows, shape.columns));
  const Epilogue epilogue = PlanEpilogue(problem, shape.columns, halves.run_in_tile, plan);
  const ir::CppKernel cpp = ir::RenderCpp(epilogue.kernel, plan);
  ParameterStruct params(plan, "Params");
  params.TensorMap("left", MapOf(left, kTileRows, plan));
  params.TensorMap("right0", MapOf(products.rights.front(), shape.columns / 2, plan));
  params.TensorMap("right1", MapOf(products.rights.back(), shape.columns / 2, plan));
  params.Array("int", "batch_steps", 4,
               std::array{(left.strides[kBatch] != 0).AsInt(),
                          (products.rights[0].strides[kBatch] != 0).AsInt()});
  // The tensor cores take 2048 products of terms in a cycle.
  const SymInt cycles = terms * (kTileRows * shape.columns / 2048);
  params.Array("int", "helped_steps", 4,
               std::array{HelpedSteps(epilogue, cycles), HelpedSteps(epilogue, 0)});
  params.Int32("terms", terms);
  params.Uint32("tiles", tiles);
  params.Uint32("tile_rows", tile_rows);
  params.Uint32("tile_columns", tile_columns);
  params.Uint32("step", halves.step);
  params.Uint32("run", halves.run);
  params.Int32("gap", halves.gap);
  params.Structs("epilogue::Params", "epilogue", std::array{&cpp.params});

  using fmt::literals::operator""_a;
  const std::string source = fmt::format(
      kSource, "includes"_a = fmt::join(cpp.includes, ""), "element"_a = expr::CType(left.dtype),
      "left_is_turned"_a = IsTurned(left), "right_is_turned"_a = IsTurned(products.rights[0]),
      "columns"_a = shape.columns, "pitch"_a = ResultPitch(shape.columns),
      "stages"_a = shape.stages(), "band"_a = shape.band, "steps"_a = epilogue.steps,
      "shared_bytes"_a = shape.SharedBytes(), "epilogue_params"_a = cpp.params.Declaration(),
      "epilogue"_a = cpp.body, "params"_a = params.Declaration());
  plan.Launch({.module = plan.AddModule("product", source, {}, ir::GpuOptions()),
               .symbol = "kcd_product",
               .grid = {Min(tiles, plan.SmCount())},
               .block = {kThreads},
               .shared_bytes = shape.SharedBytes(),
               .parameters = {params.Recipe()},
               .may_start_early = plan.LastStepIsLaunch()});
  return absl::OkStatus();
}

}  // namespace kcd::product
