#include "kernels/reduction/schedule.h"

#include <algorithm>
#include <bit>

namespace kcd::reduction {
namespace {

using pointwise::kThreads;
using pointwise::kTile;
using pointwise::kTileElements;
using pointwise::ScheduleBuilder;

constexpr int kWarp = 32;
constexpr int kLargestTeam = 512;
// Fewer threads than this on a row would not fill a cache line with each load.
constexpr int kSmallestTeam = 8;
constexpr int kMostElements = 32;
constexpr int kMostSlots = 16;
constexpr int kBytesInFlight = 64;
// The registers that the states of all folds may take, were each state one.
constexpr int kMostStates = 64;

// An H100's. With the device's own count, the order of a sum, and so its bits, would differ between
// the GPUs of one target.
constexpr int kSms = 132;
constexpr int kLeastStepsOfPart = 4;

constexpr int kLargestCluster = 8;
// What a block stashes if its cluster can grow, and if not.
constexpr int kStashBytes = 32 << 10;
constexpr int kMostStashBytes = 64 << 10;

// The least power of two that is at least `count`, but at most `limit`.
int Capacity(ScheduleBuilder& builder, SymInt count, int limit) {
  int capacity = 1;
  while (capacity < limit && !builder.Holds(count <= capacity)) capacity *= 2;
  return capacity;
}

int MostElements(const pointwise::Body& body) {
  const size_t by_code = 2 * pointwise::kMostInstructions / body.Instructions();
  return static_cast<int>(std::bit_floor(std::clamp<size_t>(by_code, 1, kMostElements)));
}

int MostSlots(const ReductionSchedule& s, int most_elements, PlanBuilder& plan) {
  int bytes = 0;
  for (const pointwise::Stream& stream : s.streams) {
    if (!stream.written) bytes = std::max(bytes, s.width * pointwise::LaneBytes(stream));
  }
  const int wanted = std::clamp(kBytesInFlight / std::max(bytes, 1), 1, kMostSlots);
  const int most = std::min(kMostSlots, most_elements / s.width);
  const int usual = std::min(wanted, most);
  return plan.Choose("most_runs_per_thread", {usual, std::max(usual / 2, 1), std::max(usual / 4, 1),
                                              std::min(usual * 2, most)});
}

void ChooseTeam(ReductionSchedule& s, ScheduleBuilder& builder, int most_slots, PlanBuilder& plan) {
  // A column form's block has up to this many runs side by side, and its other threads go down
  // them.
  const int largest =
      s.form == Form::kRow
          ? kLargestTeam
          : kThreads / Capacity(builder, s.breadth,
                                plan.Choose("runs_across", {kWarp, kWarp / 2, kWarp / 4}));
  const int capacity = Capacity(builder, s.depth, 2 * largest * most_slots);
  s.resident = capacity <= largest * most_slots;
  const int smallest = s.form == Form::kRow ? std::min(capacity, kSmallestTeam) : 1;
  s.team = s.resident ? std::max(capacity / most_slots, smallest) : std::min(largest, kThreads);
  s.slots = s.resident ? capacity / s.team : most_slots;
  s.threads = std::max(s.team, kThreads);
}

// Keeps what several passes read in shared memory, if a block or a cluster has room for a row.
void ChooseStash(ReductionSchedule& s, ScheduleBuilder& builder, const pointwise::Problem& problem,
                 PlanBuilder& plan) {
  std::vector<int> reads(s.streams.size());
  for (int pass = 0; pass <= problem.body.Passes(); ++pass) {
    for (const size_t i :
         problem.body.StreamsOf(problem.body.RootsOfPass(pass, s.streams), s.streams)) {
      if (++reads[i] == 2 && s.streams[i].tensor && !s.streams[i].shared) {
        s.stashed.push_back(i);
      }
    }
  }
  if (s.stashed.empty()) return;
  const int sm = plan.target().sm;
  const int largest = sm >= kFirstWithClusters ? kLargestCluster : 1;
  const int most_bytes = sm >= 80 ? kMostStashBytes : kStashBytes;
  if (!builder.Holds(CeilDiv(s.row_steps, largest) * s.StashBytesPerStep() <= most_bytes)) {
    s.stashed.clear();
    return;
  }
  // With none, the later passes read memory again, and may find the row in the L2 cache.
  const int wanted_bytes =
      plan.Choose("stash_kib", {kStashBytes >> 10, kStashBytes >> 11, most_bytes >> 10, 0}) << 10;
  if (wanted_bytes == 0) {
    s.stashed.clear();
    return;
  }
  const int steps_of_block = std::max(wanted_bytes / s.StashBytesPerStep(), 1);
  s.parts = s.cluster = Capacity(builder, CeilDiv(s.row_steps, steps_of_block), largest);
  // The launcher asks for this on a GPU that is too small for the cluster
  // (client/cpp/runtime/kernel.cc). As many blocks take the same steps, and are joined in the same
  // order, so no bit changes.
  if (s.cluster > 1 && plan.ChooseForAll("clusters", {1, 0}) == 0) {
    s.stashed.clear();
    s.cluster = 1;
    s.split = true;
    return;
  }
  s.stash_steps = CeilDiv(s.row_steps, s.cluster);
}

}  // namespace

int ReductionSchedule::StashBytesPerStep() const {
  int bytes = 0;
  for (const size_t i : stashed) bytes += threads * slots * width * ElementBytes(streams[i]);
  return bytes;
}

int ReductionSchedule::RowsPerBlock() const {
  return threads / team * (form == Form::kRow ? 1 : form == Form::kColumn ? width : kTileElements);
}

ReductionSchedule ChooseSchedule(const pointwise::Problem& problem, PlanBuilder& plan) {
  ReductionSchedule s;
  ScheduleBuilder builder(s, problem.sizes, problem.streams, problem.CountOf(problem.kept) == 0,
                          plan);
  const bool by_row = problem.rows_are_adjacent;
  builder.Merge(by_row ? problem.reduced : problem.kept);
  s.inner_rank = s.sizes.size();
  builder.Merge(by_row ? problem.kept : problem.reduced);

  const int most_elements = MostElements(problem.body);
  const int most_states = static_cast<int>(
      std::bit_floor(kMostStates / std::max<size_t>(problem.body.folds.size(), 1)));
  const int most_width = by_row ? most_elements : std::min(most_elements, most_states);
  builder.ChooseWidth(most_width);
  if (!by_row && most_width >= kTileElements) builder.ChooseTiles(s.inner_rank);
  builder.ChooseAccesses();
  s.form = by_row ? Form::kRow : s.tiled ? Form::kTiled : Form::kColumn;
  s.whole = !s.tiled && builder.Holds(s.sizes[0] % s.width == 0);

  s.steps = s.sizes;
  s.steps[0] = CeilDiv(s.sizes[0], s.tiled ? kTile : s.width);
  if (s.tiled) s.steps[1] = CeilDiv(s.sizes[1], kTile);
  const SymInt inner = Product(std::span(s.steps).first(s.inner_rank));
  const SymInt outer = Product(std::span(s.steps).subspan(s.inner_rank));
  s.breadth = by_row ? outer : inner;
  s.depth = by_row ? inner : outer;
  if (s.tiled) {
    s.slots = kTileElements / s.width;
    s.row_steps = s.depth;
    s.blocks = s.breadth;
  } else {
    ChooseTeam(s, builder, MostSlots(s, most_elements, plan), plan);
    s.row_steps = CeilDiv(s.depth, int64_t{s.team} * s.slots);
    s.blocks = CeilDiv(s.breadth, s.threads / s.team);
  }
  if (s.resident) return s;

  if (by_row) ChooseStash(s, builder, problem, plan);
  if (s.stashed.empty() && !s.split) {
    const int resident = s.tiled ? 3 : 4;  // What their registers allow.
    // Where rows alone fill the GPU, no value would change the kernel.
    const bool few_rows = s.blocks.example() <= int64_t{kSms} * resident;
    const int blocks_per_sm =
        few_rows ? plan.Choose("blocks_per_sm", {resident, resident / 2, resident * 2}) : resident;
    const SymInt parts =
        Min(int64_t{kSms} * blocks_per_sm / s.blocks, s.row_steps / kLeastStepsOfPart);
    s.split = !builder.Holds(parts <= 1);
    if (s.split) s.parts = parts;
  }
  return s;
}

}  // namespace kcd::reduction
