#include "kernels/gpu/pointwise.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/gpu/tiles.h"

namespace kcd::gpu {
namespace {

using fused::Access;

// What each thread should have in flight for the SMs together to keep memory busy.
constexpr int kBytesInFlight = 16;
constexpr int kMostSlots = 8;

struct PointwiseSchedule : fused::Schedule {
  int slots = 1;
  // How many runs or squares there are along each dimension.
  std::vector<SymInt> steps;
  // Those of the runs. The strays have further blocks.
  SymInt blocks;
};

int ChooseSlots(const fused::Schedule& schedule, const fused::Body& body, int most_elements,
                PlanBuilder& plan) {
  int bytes = 0;
  int written = 0;
  for (const fused::Stream& stream : body.streams) {
    if (stream.cached || stream.access == Access::kBroadcast) continue;
    (stream.IsInput() ? bytes : written) += schedule.width * stream.ElementBytes();
  }
  // With no loads to wait for, a few runs share the cost of starting a thread.
  if (bytes == 0) bytes = std::max(written / 2, 1);
  const int most = std::min(most_elements / schedule.width, kMostSlots);
  std::vector<int> values = {std::clamp(kBytesInFlight / bytes, 1, most)};
  for (int slots = 1; slots <= most; slots *= 2) values.push_back(slots);
  return plan.Choose("runs_per_thread", values);
}

PointwiseSchedule ChooseSchedule(fused::Problem& problem, PlanBuilder& plan) {
  const int most_elements = static_cast<int>(
      std::bit_floor(std::clamp<size_t>(fused::kMostInstructions / problem.body.Instructions(), 1,
                                        ElementsOfTile(fused::kLargestTile))));
  PointwiseSchedule s;
  fused::ScheduleBuilder builder(s, problem, plan);
  builder.Merge(problem.order);
  if (most_elements >= kFewestOfTile) builder.ChooseTiles(1, s.sizes.size(), /*of_outputs=*/true);
  ChooseTileSide(s, builder, most_elements, problem.body.Instructions(), plan);
  builder.ChooseWidth(s.tiled ? ElementsOfTile(s.tile) : most_elements,
                      fused::Ragged::kStraysOrFlatten);
  s.slots = s.tiled ? ElementsOfTile(s.tile) / s.width
                    : ChooseSlots(s, problem.body, most_elements, plan);

  s.steps = s.sizes;
  s.steps[0] = s.tiled ? CeilDiv(s.sizes[0], s.tile) : s.sizes[0] / s.width;
  if (s.tiled) s.steps[1] = CeilDiv(s.sizes[1], s.tile);
  s.blocks = CeilDiv(Product(s.steps), s.tiled ? 1 : kThreads * s.slots);
  return s;
}

class PointwiseKernel {
 public:
  PointwiseKernel(const fused::Problem& problem, const PointwiseSchedule& schedule,
                  PlanBuilder& plan)
      : b_(problem, schedule.IndexType(), plan),
        s_(schedule),
        inputs_(problem.body.SourcesOf(problem.body.OutputRoots(false)).streams) {}

  ir::Kernel Build() && {
    ir::Kernel& kernel = b_.kernel();
    kernel.threads = kThreads;
    kernel.blocks = s_.blocks;
    if (s_.tiled) {
      Square();
    } else if (!s_.aligned_to) {
      Compute(WholeRuns());
    } else {
      std::vector<SymInt> places = s_.sizes;
      places[0] =
          s_.sizes.size() == 1 ? s_.sizes[0] % s_.width : RowParts::MostStrays(s_, b_.body());
      kernel.blocks = s_.blocks + CeilDiv(Product(places), kThreads);
      b_.If(
          b_.BlockIndex() < b_.Index(s_.blocks), [&] { Compute(WholeRuns()); },
          [&] { Compute(Strays(places)); });
    }
    return b_.FinishKernel();
  }

 private:
  void Compute(Runs runs) {
    runs.Load(inputs_);
    runs.Write(b_.body().Outputs(false), b_.body().faults);
  }

  void Square() {
    const Values square = b_.Unravel(b_.BlockIndex(), s_.steps);
    Runs runs = TileRuns(b_, s_, square);
    // Direct loads come first, to be in flight while the others are turned.
    runs.Load(inputs_);
    const Transposer transposer(b_, s_);
    transposer.Load(inputs_, square, runs);
    runs.Load(inputs_);
    transposer.Write(b_.body().Outputs(false), square, runs);
  }

  // Neighbouring threads have neighbouring runs, in the order of memory.
  Runs WholeRuns() {
    const auto locate = [this](Value slot) {
      const Value first = b_.BlockIndex() * (int64_t{s_.slots} * kThreads) + b_.Thread();
      const Value number = first + slot * kThreads;
      Spot spot{b_.Unravel(number, s_.steps), number < b_.Index(Product(s_.steps))};
      if (s_.sizes.size() == 1) {
        return Spot{{first * s_.width}, spot.exists, slot * (int64_t{kThreads} * s_.width)};
      }
      spot.at[0] = spot.at[0] * s_.width;
      if (s_.aligned_to) {
        const RowParts row(b_, s_, spot.at);
        spot.exists = spot.exists & (spot.at[0] < row.covered);
        spot.at[0] = spot.at[0] + row.head;
      }
      return spot;
    };
    return {b_, s_, s_.width, s_.slots, locate};
  }

  // One for each thread. `places` has room for any row's in dimension 0.
  Runs Strays(const std::vector<SymInt>& places) {
    const auto locate = [this, places](Value) {
      const Value number = (b_.BlockIndex() - b_.Index(s_.blocks)) * kThreads + b_.Thread();
      Values at = b_.Unravel(number, places);
      const RowParts row(b_, s_, at);
      const Value exists = (number < b_.Index(Product(places))) & (at[0] < row.strays);
      at[0] = row.Stray(at[0]);
      return Spot{at, exists};
    };
    return {b_, s_, 1, 1, locate};
  }

  fused::KernelBuilder b_;
  const PointwiseSchedule& s_;
  std::vector<size_t> inputs_;
};

}  // namespace

absl::StatusOr<ir::Kernel> PlanPointwise(fused::Problem& problem, PlanBuilder& plan) {
  const SymInt count = Product(problem.sizes);
  const PointwiseSchedule schedule = ChooseSchedule(problem, plan);
  ir::Kernel kernel = PointwiseKernel(problem, schedule, plan).Build();
  KCD_RETURN_IF_ERROR(plan.Require(
      kernel.blocks <= std::numeric_limits<int32_t>::max(),
      "the result has {} elements, more than one launch can cover; split it", {count}));
  plan.Setting("walk", schedule.tiled ? "tiled" : "flat");
  plan.Setting("runs_per_thread", std::to_string(schedule.slots));
  AddSettings(schedule, problem.body.streams, plan);
  return kernel;
}

}  // namespace kcd::gpu
