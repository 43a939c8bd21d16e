#include "kernels/gpu/reduction_schedule.h"

#include <algorithm>
#include <bit>

#include "kernels/fused/folding.h"
#include "kernels/fused/rewrites.h"
#include "kernels/gpu/tiles.h"

namespace kcd::gpu {
namespace {

using fused::Stream;

constexpr int kLargestTeam = 512;
// Fewer threads than this on a row would not fill a cache line with each load.
constexpr int kSmallestTeam = 8;
constexpr int kMostElements = 32;
constexpr int kMostSlots = 16;
// In instructions. Two runs of such elements would take most of a thread's registers.
constexpr size_t kLongElement = 96;
constexpr int kBytesInFlight = 64;
// The registers that the states of all folds may take, were each state one.
constexpr int kMostStates = 64;

constexpr int kRegistersOfSm = 64 << 10;
constexpr int kBusyBlocks = 12;
constexpr int kLeastSplitSteps = 8;
// Of each row. With fewer elements, a part's states would be too large a share of the traffic.
constexpr int kLeastOfPart = 32;
// Each part of a column form's scan merges the totals of all those before it.
constexpr int kMostPartsOfColumnScan = 32;
// Columns of at most this many elements are shared among many threads, if they are too few to fill
// the GPU, which saves the launch that a split would add.
constexpr int kShortColumn = 1152;

constexpr int kFirstWithClusters = 90;
constexpr int kLargestCluster = 8;
// What a block may stash on any GPU, and from sm_80 on.
constexpr int kStashBytes = 32 << 10;
constexpr int kMostStashBytes = 64 << 10;
constexpr int kCachedRowBytes = 128 << 10;

bool IsColumnSum(const Stream& stream) { return stream.role == Stream::Role::kColumnSum; }

class Chooser {
 public:
  Chooser(fused::Problem& problem, PlanBuilder& plan)
      : problem_(problem),
        body_(problem.body),
        plan_(plan),
        across_(problem.DimensionAcrossRows()),
        builder_(s_, problem, plan) {}

  ReductionSchedule Run(const std::vector<int>& crossed) && {
    const auto has = [&](fused::Folded::Form form) {
      return std::ranges::count(body_.folds, form, &fused::Folded::form) != 0;
    };
    // A scan from each end needs the whole row at once, as a column sum's states do.
    must_be_resident_ = !crossed.empty() ||
                        (has(fused::Folded::Form::kPrefix) && has(fused::Folded::Form::kSuffix));
    const bool may_tile = !must_be_resident_ && !body_.HasScans() &&
                          body_.Instructions() * kFewestOfTile <= 2 * fused::kMostInstructions;
    const int across = may_tile ? across_ : -1;
    if (across >= 0) {
      std::erase(problem_.order, across);
      problem_.order.push_back(across);
    }
    const bool by_row = must_be_resident_ || problem_.RowsAreAdjacent();
    std::vector<int> kept = problem_.Kept();
    std::erase_if(kept, [&](int dim) { return std::ranges::count(crossed, dim) != 0; });
    (by_row ? s_.reduced : s_.kept) = Merge(by_row ? problem_.Reduced() : kept);
    if (!crossed.empty()) s_.crossed = Merge(crossed);
    (by_row ? s_.kept : s_.reduced) = Merge(by_row ? kept : problem_.Reduced());
    builder_.FindInputsOfRows(s_.reduced.first, s_.reduced.end);
    // A column sum's coordinate in the first crossed dimension is its part.
    for (Stream& stream : body_.streams) {
      if (IsColumnSum(stream)) stream.strides[s_.crossed.first] = ColumnCount();
    }

    ChooseWidth(by_row, /*is_mixed=*/across >= 0);
    g_.form = by_row        ? Form::kRow
              : !s_.tiled   ? Form::kColumn
              : across >= 0 ? Form::kMixed
                            : Form::kTiled;
    g_.width = s_.width;
    depth_ = Product(s_.reduced.Of(s_.Steps(g_)));
    if (s_.tiled) {
      g_.slots = ElementsOfTile(s_.tile) / s_.width;
      if (g_.form == Form::kMixed) g_.team = s_.tile / g_.slots;
    } else {
      ChooseTeam();
    }
    s_.part_steps = s_.row_steps = s_.tiled ? depth_ : CeilDiv(depth_, int64_t{g_.team} * g_.slots);
    if (s_.Crosses()) ChooseCrossing();
    if (s_.resident) return s_;

    FoldOnline(body_);
    if (by_row && !body_.HasScans()) ChooseStash();
    if (s_.stashed.empty() && !s_.split) ChooseSplit();
    if (s_.split) ChooseMerging();
    return s_;
  }

 private:
  Dimensions Merge(std::span<const int> dims) {
    const size_t first = s_.sizes.size();
    builder_.Merge(dims);
    return {first, s_.sizes.size()};
  }

  SymInt ColumnCount() const {
    return Product(s_.reduced.Of(s_.sizes)) * Product(s_.kept.Of(s_.sizes));
  }

  // The least power of two that is at least `count`, but at most `limit`.
  int Capacity(SymInt count, int limit) {
    int capacity = 1;
    while (capacity < limit && !builder_.Holds(count <= capacity)) capacity *= 2;
    return capacity;
  }

  void ChooseWidth(bool by_row, bool is_mixed) {
    const size_t by_code = 2 * fused::kMostInstructions / body_.InstructionsOfElement();
    most_elements_ =
        static_cast<int>(std::bit_floor(std::clamp<size_t>(by_code, 1, kMostElements)));
    const int most_states =
        static_cast<int>(std::bit_floor(kMostStates / std::max<size_t>(body_.folds.size(), 1)));
    const int most_width = by_row ? most_elements_ : std::min(most_elements_, most_states);
    if (is_mixed) {
      builder_.ChooseTiles(s_.reduced.first, s_.reduced.end, /*of_outputs=*/true);
    } else if (!by_row && most_width >= kFewestOfTile && !body_.HasScans()) {
      builder_.ChooseTiles(1, s_.kept.end, /*of_outputs=*/true);
    }
    ChooseTileSide(s_, builder_, is_mixed ? 2 * most_elements_ : most_width,
                   body_.InstructionsOfElement(), plan_);
    const bool may_stray = by_row && s_.reduced.end == 1 && !s_.Crosses() && !body_.HasScans();
    builder_.ChooseWidth(s_.tiled ? std::min(most_width, ElementsOfTile(s_.tile)) : most_width,
                         may_stray ? fused::Ragged::kStrays : fused::Ragged::kNarrow);
  }

  // The registers that a run of the inputs takes: of all of them, or of the widest tensor.
  int InputBytes(bool of_all) const {
    int bytes = 0;
    for (const Stream& stream : body_.streams) {
      if (!stream.IsInput() || stream.per_row || stream.access == fused::Access::kBroadcast)
        continue;
      const int own = s_.width * stream.ElementBytes();
      bytes =
          of_all ? bytes + own : std::max(bytes, own * static_cast<int>(stream.interleaved.size()));
    }
    return bytes;
  }

  int RegistersToCross(int elements) const {
    const auto sums = static_cast<int>(std::ranges::count_if(body_.streams, IsColumnSum));
    return fused::RegistersToCross(elements, InputBytes(true) / s_.width, sums);
  }

  // Whether an element takes long enough that many threads matter more than many loads in each.
  bool IsBusy() const {
    constexpr size_t kManyInstructions = 48;
    return body_.InstructionsOfElement() > kManyInstructions;
  }

  int MostSlots() {
    const int wanted = std::clamp(kBytesInFlight / std::max(InputBytes(false), 1), 1, kMostSlots);
    const int most = std::min(kMostSlots, most_elements_ / s_.width);
    int usual = static_cast<int>(std::bit_floor<unsigned>(std::min(wanted, most)));
    const int for_half = std::max(kMostElements / 2 / s_.width, 1);
    const int for_quarter = std::max(for_half / 2, 1);
    if (g_.form != Form::kRow) {
      if (IsBusy()) usual = std::min(usual, for_quarter);
    } else if (s_.Crosses()) {
      // A column sum's states take as many registers again.
      const bool fits = RegistersToCross(kMostElements / 2) <= fused::kMostRegistersToCross;
      usual = std::min(usual, fits ? for_half : for_quarter);
    } else if (s_.width > 1 && builder_.Holds(depth_ <= kWarp / 2)) {
      // Each load of a warp then takes whole rows.
      usual = 1;
    } else if (builder_.Holds(depth_ > kWarp && depth_ <= int64_t{kLargestTeam} * for_half)) {
      // Such rows wait at barriers, so their threads are many, and start all their loads at once.
      // Where one run for each does not fill the GPU, only the time to the last load counts.
      const SymInt runs = depth_ * Product(s_.kept.Of(s_.sizes));
      const bool is_tiny = builder_.Holds(runs <= int64_t{kUsualSmCount} * kLargestTeam);
      const bool is_long = body_.InstructionsOfElement() > kLongElement && !body_.HasScans() &&
                           builder_.Holds(depth_ <= int64_t{kLargestTeam} * for_quarter);
      usual = std::min(usual, is_tiny   ? Capacity(CeilDiv(depth_, kLargestTeam), for_half)
                              : is_long ? for_quarter
                                        : for_half);
    }
    // Each scan keeps a sum for every element.
    const auto scans = std::ranges::count_if(body_.folds, &fused::Folded::IsScan);
    usual = std::min(usual, std::max((2 * for_half) >> std::min<int64_t>(scans, 2), 1));
    return plan_.Choose(
        "most_runs_per_thread",
        {usual, std::max(usual / 2, 1), std::max(usual / 4, 1), std::min(usual * 2, most)});
  }

  // A column form's block has up to this many runs side by side, and its other threads go down
  // them.
  int RunsAcross() {
    const SymInt breadth = Product(s_.kept.Of(s_.Steps(g_)));
    // Fewer would not fill two sectors.
    const int fewest = std::clamp(2 * kWarp / std::max(InputBytes(false), 1), 4, kWarp);
    const int longest = IsBusy() ? kShortColumn / 8 : kShortColumn;
    int usual = kWarp;
    if (builder_.Holds(depth_ <= longest && depth_ > kWarp &&
                       breadth <= int64_t{kUsualSmCount} * kWarp / 2)) {
      usual = fewest;
    } else if (builder_.Holds(breadth <= int64_t{4} * kWarp)) {
      // Narrower blocks are more, and so need fewer parts.
      usual = std::max(fewest, kWarp / 4);
    }
    return Capacity(breadth, plan_.Choose("runs_across", {usual, kWarp, kWarp / 2, kWarp / 4}));
  }

  void ChooseTeam() {
    const bool by_row = g_.form == Form::kRow;
    const int most_slots = MostSlots();
    const int largest = by_row ? kLargestTeam : kThreads / RunsAcross();
    const int room =
        must_be_resident_ ? static_cast<int>(fused::kLongestResidentRow) : largest * most_slots;
    const int capacity = Capacity(depth_, 2 * room);
    s_.resident = capacity <= room;
    if (!s_.resident) {
      g_.team = std::min(largest, kThreads);
      g_.slots = most_slots;
      return;
    }
    int smallest = by_row ? std::min(capacity, kSmallestTeam) : 1;
    // A thread needs several single elements in flight, and L1 joins neighbouring rows' loads.
    if (by_row && s_.width == 1) smallest = std::clamp(capacity / 4, 1, kSmallestTeam);
    g_.team = std::clamp(capacity / most_slots, smallest, largest);
    const bool three_quarters =
        capacity >= 4 && builder_.Holds(depth_ <= int64_t{capacity} / 4 * 3);
    // Three runs for each of half as many threads leave none idle, if they fit.
    const bool has_room = most_elements_ >= 3 * s_.width && (!s_.Crosses() || body_.Passes() == 1);
    if (three_quarters && capacity / g_.team == 2 && g_.team > smallest && has_room) {
      g_.team /= 2;
    }
    g_.slots = capacity / g_.team;
    // Single elements leave a thread so many slots that eighths are worth a variant too.
    const int unit = std::max(g_.slots / 8, 1);
    if (three_quarters && g_.slots >= 4) g_.slots = g_.slots / 4 * 3;
    if (g_.slots >= 6 && builder_.Holds(depth_ <= int64_t{g_.slots - unit} * g_.team))
      g_.slots -= unit;
    g_.threads = std::max(g_.team, kThreads);
    s_.loads_all_ahead = by_row && g_.team > kWarp && !s_.Crosses() &&
                         g_.slots * InputBytes(true) <= 2 * kBytesInFlight;
  }

  // How many blocks share a multiprocessor, if each thread needs about this many registers.
  int ResidentBlocks(int registers, int most) const {
    return std::clamp(kRegistersOfSm / g_.threads / registers, 1, most);
  }

  // The blocks all run at once, so that their partial sums are few.
  void ChooseCrossing() {
    const int registers = RegistersToCross(g_.slots * s_.width);
    // A few spills cost less than leaving one block alone on its multiprocessor.
    const int usual = ResidentBlocks(
        registers <= fused::kMostRegistersToCross ? std::min(registers, 128) : registers, 8);
    s_.resident_blocks = plan_.Choose("blocks_per_sm", {usual, std::max(usual - 1, 1), usual + 1});
    const SymInt batches = CeilDiv(Product(s_.crossed.Of(s_.sizes)), g_.Teams());
    const SymInt wanted = int64_t{kUsualSmCount} * s_.resident_blocks / s_.Blocks(g_);
    s_.part_steps = CeilDiv(batches, Max(wanted, 1));
    problem_.parts = s_.parts = CeilDiv(batches, s_.part_steps);
    for (Stream& stream : body_.streams) {
      if (!IsColumnSum(stream)) continue;
      PlanTensor& sums_tensor = problem_.tensors.emplace_back(*stream.tensor);
      sums_tensor.byte_offset =
          plan_.ReserveWorkspace(ColumnCount() * s_.parts * stream.ElementBytes());
      problem_.part_offsets.push_back(sums_tensor.byte_offset);
      stream.tensor = &sums_tensor;
    }
  }

  // Keeps what several passes read in shared memory, if a block or a cluster has room for a row.
  void ChooseStash() {
    std::vector<int> reads(body_.streams.size());
    for (int pass = 0; pass <= body_.Passes(); ++pass) {
      for (const size_t i : body_.SourcesOf(body_.RootsOfPass(pass)).streams) {
        const Stream& stream = body_.streams[i];
        const bool is_plain = s_.width == 1 || (stream.access == fused::Access::kVector &&
                                                stream.interleaved.size() == 1);
        if (++reads[i] == 2 && stream.tensor && !stream.cached && !stream.per_row && is_plain) {
          s_.stashed.push_back(i);
        }
      }
    }
    if (s_.stashed.empty()) return;
    const int sm = plan_.target().sm;
    const int largest = sm >= kFirstWithClusters ? kLargestCluster : 1;
    const int most_bytes = sm >= 80 ? kMostStashBytes : kStashBytes;
    const int step_bytes = s_.StashBytesPerStep(body_);
    const SymInt row_bytes = s_.row_steps * step_bytes;
    if (!builder_.Holds(CeilDiv(s_.row_steps, largest) * step_bytes <= most_bytes))
      return s_.stashed.clear();
    // With none, the later passes read memory again. For rows that are short enough to stay in the
    // L2 cache, that is quicker than a cluster.
    const bool is_cached = builder_.Holds(row_bytes > most_bytes && row_bytes <= kCachedRowBytes);
    const int wanted_bytes =
        plan_.Choose("stash_kib", {is_cached ? 0 : most_bytes >> 10, most_bytes >> 10,
                                   kStashBytes >> 10, kStashBytes >> 11, 0})
        << 10;
    if (wanted_bytes == 0) return s_.stashed.clear();
    const int steps_of_block = std::max(wanted_bytes / step_bytes, 1);
    s_.parts = s_.cluster = Capacity(CeilDiv(s_.row_steps, steps_of_block), largest);
    s_.part_steps = CeilDiv(s_.row_steps, s_.cluster);
    // The launcher asks for this on a GPU that is too small for the cluster
    // (client/cpp/runtime/kernel.cc). As many blocks take the same steps, and are joined in the
    // same order, so no bit changes.
    if (s_.cluster > 1 && plan_.ChooseForAll("clusters", {1, 0}) == 0) {
      s_.stashed.clear();
      s_.cluster = 1;
      s_.split = true;
    }
  }

  void ChooseSplit() {
    constexpr int kSpareRegisters = 28;
    int registers = kSpareRegisters + g_.slots * InputBytes(true) / 4;
    for (const fused::Folded& fold : body_.folds) {
      for (const DType dtype : StateTypes(problem_, fold)) {
        registers += g_.RowsOfThread() * SizeOf(dtype) / 4;
      }
    }
    // How many busy blocks fit is hard to foresee, so there are enough for several turns.
    const int of_tiles = s_.tile == fused::kLargestTile ? 3 : 6;
    const int resident = IsBusy()   ? kBusyBlocks
                         : s_.tiled ? of_tiles
                                    : std::max(ResidentBlocks(registers, 4), 2);
    const SymInt blocks = s_.Blocks(g_);
    // Where rows alone fill the GPU, no value would change the kernel.
    const bool few_rows = blocks.example() <= int64_t{kUsualSmCount} * resident;
    const int blocks_per_sm =
        few_rows ? plan_.Choose("blocks_per_sm", {resident, resident / 2, resident * 2}) : resident;
    const int elements_of_step =
        g_.form == Form::kRow ? kLeastOfPart : g_.team * (g_.form == Form::kTiled ? 1 : g_.slots);
    SymInt parts = Min(int64_t{kUsualSmCount} * blocks_per_sm / blocks,
                       s_.row_steps / ((kLeastOfPart + elements_of_step - 1) / elements_of_step));
    if (g_.form != Form::kRow && body_.HasScans()) parts = Min(parts, kMostPartsOfColumnScan);
    // A further launch takes as long as several steps. Where blocks nearly fill the GPU, it gains
    // only if each would run for long.
    const int least_steps = IsBusy() ? kLeastSplitSteps / 2 : kLeastSplitSteps;
    s_.split = builder_.Holds(
        parts > 1 && s_.row_steps >= least_steps &&
        (blocks <= int64_t{2} * kUsualSmCount || s_.row_steps >= int64_t{4} * kLeastSplitSteps));
    if (!s_.split) return;
    s_.part_steps = CeilDiv(s_.row_steps, parts);
    s_.parts = CeilDiv(s_.row_steps, s_.part_steps);
    body_.scans_need_totals = true;
    body_.OrderFolds();
  }

  void ChooseMerging() {
    constexpr int kFewParts = 8;
    if (g_.form == Form::kRow) {
      s_.merging = {.team = builder_.Holds(s_.parts <= kWarp) ? kWarp : kThreads};
    } else {
      const bool few = builder_.Holds(s_.parts <= kFewParts);
      const bool many = builder_.Holds(s_.parts > int64_t{kFewParts} * kFewParts);
      s_.merging = {.form = Form::kColumn, .team = few ? 1 : many ? kWarp : kFewParts};
    }
  }

  fused::Problem& problem_;
  fused::Body& body_;
  PlanBuilder& plan_;
  int across_;
  ReductionSchedule s_;
  Geometry& g_ = s_.geometry;
  fused::ScheduleBuilder builder_;
  bool must_be_resident_ = false;
  // What one thread's code may repeat for.
  int most_elements_ = 1;
  // The runs of a row.
  SymInt depth_;
};

}  // namespace

std::vector<SymInt> ReductionSchedule::Steps(const Geometry& of) const {
  std::vector<SymInt> steps = sizes;
  steps[0] = of.HasSquares() ? CeilDiv(sizes[0], tile) : sizes[0] / of.width;
  if (of.HasSquares()) steps[tile_dim] = CeilDiv(sizes[tile_dim], tile);
  return steps;
}

SymInt ReductionSchedule::Blocks(const Geometry& of) const {
  const std::vector<SymInt> steps = Steps(of);
  return CeilDiv(Product(kept.Of(steps)), of.HasSquares() || Crosses() ? 1 : of.Teams());
}

int ReductionSchedule::StashBytesPerStep(const fused::Body& body) const {
  int bytes = 0;
  for (const size_t i : stashed) bytes += body.streams[i].ElementBytes();
  return bytes * geometry.threads * geometry.slots * width;
}

ReductionSchedule ChooseReductionSchedule(fused::Problem& problem, PlanBuilder& plan) {
  std::vector<int> crossed;
  const auto sum = std::ranges::find_if(problem.body.streams, IsColumnSum);
  for (const int dim : problem.Kept()) {
    if (sum != problem.body.streams.end() && sum->strides[dim].Is(0)) crossed.push_back(dim);
  }
  return Chooser(problem, plan).Run(crossed);
}

}  // namespace kcd::gpu
