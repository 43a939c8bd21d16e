#include "kernels/attention/common/kernel.h"

#include <array>

#include "kernels/expr/emitter.h"

namespace kcd::attention {
namespace {

constexpr int kPanelColumns = 64;

std::string Source(std::string_view includes, std::string_view text, std::string_view header) {
  return fmt::format(
      "{}\nnamespace kcd {{\n\n{}\n}}  // namespace kcd\n\n#include \"kernels/attention/{}\"\n",
      includes, text, header);
}

}  // namespace

int SharedMemoryLimit(const Target& target) {
  switch (target.sm) {
    case 80:
    case 87:
      return 163 << 10;
    case 90:
    case 100:
    case 101:
    case 103:
    case 110:
      return 227 << 10;
    default:
      // The least of any GPU since sm_80, and so the safe answer for one that is newer than kcd.
      return 99 << 10;
  }
}

int TileBytes(int rows, int columns, DType dtype) {
  return rows *
         (dtype == DType::kFloat32 ? (columns + 4) * 4 : RoundUp(columns, kPanelColumns) * 2);
}

WorkOrder WorkOrder::Of(SymInt batch, SymInt heads, SymInt tiles_per_head, SymInt sharing_heads,
                        SymInt streamed_bytes, bool is_uneven, PlanBuilder& plan) {
  // An H100's L2 has two halves of 25 MB, and a line that both halves' multiprocessors read is in
  // each.
  const int64_t section_bytes = int64_t{plan.Choose("section_mib", {16, 4, 32})} << 20;
  const SymInt all_heads = batch * heads;
  // The last section's short tiles must keep the other multiprocessors busy beside its longest.
  const SymInt fewest = is_uneven ? 2 * plan.SmCount() / (tiles_per_head * sharing_heads) : 0;
  const SymInt runs = Max(Max(section_bytes / streamed_bytes, fewest), 1);
  return {heads, all_heads, tiles_per_head, Min(runs * sharing_heads, all_heads)};
}

Kernel::Kernel(PlanBuilder& plan, std::string symbol, std::string header)
    : plan_(plan),
      symbol_(std::move(symbol)),
      header_(std::move(header)),
      params_(plan, "Params") {}

void Kernel::Include(std::string_view header) {
  const std::string line = fmt::format("#include \"kernels/{}\"\n", header);
  if (includes_.find(line) == std::string::npos) includes_ += line;
}

void Kernel::Text(std::string_view text, std::string_view stand_in) {
  text_ += text;
  text_for_ptx_ += stand_in;
}

void Kernel::Routines(std::string_view includes, std::string_view text, std::string_view header) {
  routines_ = Source(includes, text, header);
}

void Kernel::Constant(std::string_view name, int value) {
  Text(fmt::format("constexpr int {} = {};\n", name, value));
}

void Kernel::Flag(std::string_view name, bool value) {
  Text(fmt::format("constexpr bool {} = {};\n", name, value));
}

void Kernel::Type(std::string_view name, DType dtype) {
  Include("device/scalar_types.cuh");
  Text(fmt::format("using {} = {};\n", name, expr::CType(dtype)));
}

void Kernel::SecondParameter(const ParameterStruct& captures) { captures_ = captures.Recipe(); }

void Kernel::View(std::string_view name, const PlanTensor& tensor, int columns,
                  std::optional<DType> read_as) {
  Include("device/tensor_view.cuh");
  ParameterStruct view(plan_, fmt::format("TensorView<{}, {}, {}, {}>", expr::CType(tensor.dtype),
                                          columns, HasAlignedRows(tensor, plan_),
                                          expr::CType(read_as.value_or(tensor.dtype))));
  view.Pointer("T*", "data", plan_.AddressOf(tensor));
  view.Array("long long", "strides", 8, tensor.strides);
  params_.Struct(name, view);
}

void Kernel::Rows(std::string_view name, const std::optional<PlanTensor>& tensor) {
  Include("device/tensor_view.cuh");
  ParameterStruct view(plan_, "RowView");
  view.Pointer("float*", "data", tensor ? std::optional(plan_.AddressOf(*tensor)) : std::nullopt);
  view.Array("long long", "strides", 8, tensor ? tensor->strides : std::vector<SymInt>(3));
  params_.Struct(name, view);
}

void Kernel::Heads(std::string_view name, const std::optional<PlanTensor>& tensor) {
  std::optional<PlanTensor> rows = tensor;
  if (rows) {
    const auto stride = [&](int dim) {
      return dim < 0 ? 0 : Select(tensor->sizes[dim] == 1, 0, tensor->strides[dim]);
    };
    rows->strides = {stride(tensor->rank() - 2), stride(tensor->rank() - 1), 0};
  }
  Rows(name, rows);
}

void Kernel::Boxes(std::string_view name, const PlanTensor& tensor, int rows, bool ragged) {
  Include("device/tma.cuh");
  const int element = SizeOf(tensor.dtype);
  // A dimension of size 1 may have a stride that TMA refuses.
  const auto bytes = [&](Dim dim) {
    return Select(tensor.sizes[dim] <= 1, 16 / element, tensor.strides[dim]) * element;
  };
  v1::TensorMap map;
  const auto add_dim = [&](SymInt size, SymInt stride) {
    map.add_sizes(plan_.Index(size));
    map.add_strides(plan_.Index(stride));
  };
  *map.mutable_address() = plan_.AddressOf(tensor);
  map.set_element_bytes(element);
  map.add_sizes(plan_.Index(tensor.sizes[kFeature]));
  for (const int size : {kPanelColumns, rows, 1, 1}) map.add_box(size);
  map.set_swizzle_bytes(128);
  map.set_l2_promotion_bytes(128);
  if (!ragged) {
    for (const Dim dim : {kPosition, kHead, kBatch}) add_dim(tensor.sizes[dim], bytes(dim));
    params_.TensorMap(name, map);
    return;
  }
  // An empty tensor may have no address, and a size of 0 leaves its map unmade.
  add_dim(Select(Product(tensor.sizes) == 0, 0, rows), bytes(kPosition));
  add_dim(1 << 30, 16);
  add_dim(1 << 30, int64_t{1} << 34);
  ParameterStruct fields(plan_, fmt::format("RaggedMap<{}>", rows));
  fields.TensorMap("map", map);
  fields.Array("long long", "strides", 8,
               std::array{bytes(kBatch) / 16, bytes(kHead) / 16, bytes(kPosition) / 16});
  params_.Struct(name, fields);
}

void Kernel::Order(const WorkOrder& order) {
  Include("attention/common/work_order.cuh");
  ParameterStruct fields(plan_, "WorkOrder");
  fields.Uint32("tiles", order.tiles());
  fields.Uint32("tiles_per_head", order.tiles_per_head);
  fields.Uint32("heads", order.heads);
  fields.Uint32("section_heads", order.section_heads);
  fields.Uint32("first_section_heads", (order.all_heads - 1) % order.section_heads + 1);
  params_.Struct("order", fields);
}

void Kernel::LaunchAtMost(std::vector<SymInt> grid, SymInt threads, int most, int shared_bytes,
                          bool may_start_early) {
  if (shared_bytes > SharedMemoryLimit(plan_.target())) {
    plan_.RefuseConfiguration("the tiles do not fit in shared memory");
  }
  Constant("kThreads", most);
  if (shared_bytes != 0) Constant("kSharedBytes", shared_bytes);
  Text("\n" + params_.Declaration());
  // Constants leave some code unreachable, and other constants unused.
  const std::array<std::string, 1> options = {"--diag-suppress=128,177,186"};
  LaunchSpec launch = {
      .module = plan_.AddModule(symbol_, Source(includes_, text_, header_), {}, options),
      .symbol = symbol_,
      .grid = std::move(grid),
      .block = {threads},
      .shared_bytes = shared_bytes,
      .parameters = {params_.Recipe()},
      .may_start_early = may_start_early};
  if (!routines_.empty()) {
    v1::Assembly assembly;
    const auto add = [&](const std::string& name, std::string text) {
      v1::SourceFile& part = *assembly.add_parts();
      part.set_name(name);
      part.set_text(std::move(text));
    };
    add(symbol_ + "_template.cu", Source(includes_, text_for_ptx_, header_));
    add("routines.cu", routines_);
    plan_.Assemble(launch.module, std::move(assembly));
  }
  if (captures_) launch.parameters.push_back(*captures_);
  plan_.Launch(launch);
}

}  // namespace kcd::attention
