#include "kernels/product/epilogue.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "kernels/gpu/runs.h"

namespace kcd::product {
namespace {

using gpu::kWarp;
using ir::Value;

// A thread's loads in flight must keep up with the tensor cores, and fit its registers.
constexpr int kBytesInFlight = 256;
constexpr int kMostElements = 64;

enum Argument { kBatch, kTileRow, kTileColumn, kStep };

// Its dimensions are those of the columns, then of the rows, and then of the batch.
struct EpilogueSchedule : fused::Schedule {
  // How many each of the three has.
  std::vector<size_t> counts;
  int slots = 1;
};

EpilogueSchedule ChooseSchedule(fused::Problem& problem, PlanBuilder& plan) {
  EpilogueSchedule s;
  fused::ScheduleBuilder builder(s, problem, plan);
  for (const std::vector<int>& dims : std::views::reverse(problem.products->dims)) {
    const size_t before = s.sizes.size();
    builder.Merge(dims);
    s.counts.push_back(s.sizes.size() - before);
  }
  const auto most = static_cast<int>(std::bit_floor(std::clamp<size_t>(
      fused::kMostInstructions / problem.body.Instructions(), 1, kMostElements)));
  builder.ChooseWidth(std::min(most, 8), fused::Ragged::kNarrow);
  int bytes = 2 * static_cast<int>(problem.products->nodes.size());
  for (const fused::Stream& stream : problem.body.streams) bytes += stream.ElementBytes();
  const int elements = std::min(most, kBytesInFlight / bytes);
  const auto slots =
      static_cast<int>(std::bit_floor<unsigned>(std::clamp(elements / s.width, 1, 8)));
  s.slots = plan.Choose("runs_per_thread", {slots, std::max(slots / 2, 1), std::min(2 * slots, 8)});
  return s;
}

class EpilogueKernel {
 public:
  EpilogueKernel(const fused::Problem& problem, const EpilogueSchedule& schedule, int tile_columns,
                 PlanBuilder& plan)
      : b_(problem, schedule.IndexType(), plan),
        s_(schedule),
        products_(*problem.products),
        columns_(tile_columns / static_cast<int>(products_.nodes.size())),
        pitch_(ResultPitch(tile_columns)) {}

  ir::Kernel Build(int run) && {
    b_.kernel().threads = kThreads;
    gpu::Runs runs(b_, s_, s_.width, s_.slots, [this](Value slot) { return Locate(slot); });
    const fused::Body& body = b_.body();
    for (int i = 0; i < std::ssize(products_.nodes); ++i) Load(i, run, runs);
    runs.Load(body.SourcesOf(body.OutputRoots(false)).streams);
    runs.Write(body.Outputs(false), body.faults);
    return b_.FinishKernel();
  }

 private:
  Value Given(Argument argument) {
    return b_.Pure(ir::Intrinsic::kArgument, DType::kInt32, {b_.Int(argument)}, {0, 1 << 30});
  }

  // The row and the column in the tile. A thread keeps its columns, if a row has no more runs than
  // a warp has threads.
  std::pair<Value, Value> InTile(Value slot) {
    const int runs = columns_ / s_.width;
    const Value thread = b_.Thread() % kWarp;
    const Value turn = Given(kStep) * s_.slots + slot;
    if (runs <= kWarp) return {thread / runs + turn * (kWarp / runs), thread % runs * s_.width};
    return {turn / (runs / kWarp), (thread + turn % (runs / kWarp) * kWarp) * s_.width};
  }

  gpu::Spot Locate(Value slot) {
    const auto [row, column] = InTile(slot);
    const std::array places = {Given(kTileColumn) * columns_ + column,
                               Given(kTileRow) * kTileRows + row, Given(kBatch)};
    gpu::Spot spot = {.exists = b_.True()};
    for (size_t i = 0; i < places.size(); ++i) {
      const auto sizes = std::span(s_.sizes).subspan(spot.at.size(), s_.counts[i]);
      const Value place = places[i].As(s_.IndexType());
      if (i < 2) spot.exists = spot.exists & (place < b_.Index(Product(sizes)));
      std::ranges::copy(b_.Unravel(place, sizes), std::back_inserter(spot.at));
    }
    return spot;
  }

  void Load(int product, int run, gpu::Runs& runs) {
    const DType dtype = products_.left.dtype;
    const ir::Array tile = b_.SharedAt(dtype, 0);
    const int width = s_.width;
    const ir::Array own =
        width > 1 ? b_.Packed(dtype, s_.slots * width) : b_.Private(dtype, s_.slots);
    b_.Unrolled(s_.slots, [&](Value slot) {
      auto [row, column] = InTile(slot);
      if (products_.nodes.size() == 2) column = column + (column / run + product) * run;
      const ir::Place place = tile[row * pitch_ + column];
      width > 1 ? b_.Move(own[slot * width], place, width) : b_.Write(own[slot], b_.Read(place));
    });
    runs.Bind(products_.nodes[product], [this, own, width](Value slot, Value lane) {
      return b_.Read(own[slot * width + lane]);
    });
  }

  fused::KernelBuilder b_;
  const EpilogueSchedule& s_;
  const fused::Products& products_;
  // Of the problem, in one tile.
  int columns_;
  int pitch_;
};

}  // namespace

Epilogue PlanEpilogue(fused::Problem& problem, int tile_columns, int run, PlanBuilder& plan) {
  const int columns = tile_columns / static_cast<int>(problem.products->nodes.size());
  const EpilogueSchedule schedule = ChooseSchedule(problem, plan);
  AddSettings(schedule, problem.body.streams, plan);
  const int elements = schedule.slots * schedule.width;
  // Fitted on an H200.
  const int cycles = elements * static_cast<int>(problem.body.Instructions()) * 3 / 2 + 200;
  return {EpilogueKernel(problem, schedule, tile_columns, plan).Build(run),
          kTileRows * columns / (kWarp * elements), cycles};
}

}  // namespace kcd::product
