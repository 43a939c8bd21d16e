#include "kernels/pointwise/schedule.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <ranges>
#include <utility>

#include "kernels/plan/captures.h"

namespace kcd::pointwise {
namespace {

// What each thread should have in flight for the SMs together to keep memory busy.
constexpr int kBytesInFlight = 16;
constexpr int kMaxSlots = 8;
// A narrower matrix would leave most of a tile idle.
constexpr int kLeastTiledSize = 16;
constexpr int kSharedBytes = 48 << 10;

int ChooseSlots(const Schedule& schedule, int most_elements, PlanBuilder& plan) {
  int bytes = 0;
  for (const Stream& stream : schedule.streams) {
    if (stream.written || stream.shared || stream.access == Access::kBroadcast) continue;
    bytes += schedule.width * ElementBytes(stream);
  }
  const int wanted = std::clamp(kBytesInFlight / std::max(bytes, 1), 1, kMaxSlots);
  const int most = most_elements / schedule.width;
  std::vector<int> values = {std::min(wanted, most)};
  for (int slots = 1; slots <= std::min(most, kMaxSlots); slots *= 2) values.push_back(slots);
  return plan.Choose("runs_per_thread", values);
}

}  // namespace

ScheduleBuilder::ScheduleBuilder(Schedule& schedule, std::span<const SymInt> sizes,
                                 std::vector<Stream> streams, SymBool empty, PlanBuilder& plan)
    : s_(schedule), sizes_(sizes), empty_(empty), plan_(plan) {
  s_.streams = std::move(streams);
  SymInt last = 0;
  for (Stream& stream : s_.streams) {
    if (stream.tensor) last = Max(last, LastOffset(*stream.tensor));
    given_.push_back(std::exchange(stream.strides, {}));
  }
  s_.small = HasSmallCount(sizes) && static_cast<bool>(last < kSmallLimit);
}

bool ScheduleBuilder::Holds(SymBool condition) {
  const bool answer = empty_.example() || condition.example();
  static_cast<void>(static_cast<bool>((answer ? condition : !condition) || empty_));
  return answer;
}

void ScheduleBuilder::Merge(std::span<const int> order) {
  const size_t before = s_.sizes.size();
  for (const int dim : std::views::reverse(order)) {
    bool merges = s_.sizes.size() > before;
    if (merges) {
      SymBool continues = true;
      for (size_t i = 0; i < given_.size(); ++i) {
        continues = continues && given_[i][dim] == s_.streams[i].strides.back() * s_.sizes.back();
      }
      merges = Holds(continues || Min(sizes_[dim], s_.sizes.back()) <= 1);
    }
    for (size_t i = 0; i < given_.size(); ++i) {
      std::vector<SymInt>& strides = s_.streams[i].strides;
      if (merges) strides.back() = Select(s_.sizes.back() == 1, given_[i][dim], strides.back());
      if (!merges) strides.push_back(given_[i][dim]);
    }
    if (merges) s_.sizes.back() = s_.sizes.back() * sizes_[dim];
    if (!merges) s_.sizes.push_back(sizes_[dim]);
  }
  if (order.empty()) {
    s_.sizes.emplace_back(1);
    for (Stream& stream : s_.streams) stream.strides.emplace_back(0);
  }
}

SymBool ScheduleBuilder::IsAdjacent(const Stream& stream, size_t dim) const {
  return stream.strides[dim] == 1 || s_.sizes[dim] == 1;
}

// Whether every run of `width` along `dim` starts at a multiple of `width`, given the address.
SymBool ScheduleBuilder::RunsAreAligned(const Stream& stream, size_t dim, int width) const {
  SymBool aligned = true;
  for (size_t other = 0; other < s_.sizes.size(); ++other) {
    if (other != dim) aligned = aligned && stream.strides[other] % width == 0;
  }
  return aligned;
}

// The outputs decide. L1 makes up for small, scattered loads, but nothing does for such stores,
// so without vectors each thread takes single elements, next to its neighbours'.
void ScheduleBuilder::ChooseWidth(int most_elements) {
  int widest = 1;
  for (const Stream& stream : s_.streams) {
    if (!stream.reduced) widest = std::max(widest, LaneBytes(stream));
  }
  s_.width = s_.sizes[0].Is(1) ? 1 : std::min(kVectorBytes / widest, most_elements);
  for (; s_.width > 1; s_.width /= 2) {
    SymBool fits = true;
    for (const Stream& stream : s_.streams) {
      if (!stream.written || stream.reduced) continue;
      const bool aligned =
          std::cmp_greater_equal(stream.tensor->example_alignment, s_.width * ElementBytes(stream));
      fits = fits && IsAdjacent(stream, 0);
      fits = fits && RunsAreAligned(stream, 0, s_.width) && SymBool(aligned);
    }
    if (Holds(fits)) break;
  }
}

// Brings the dimension along which a transposed input is contiguous to position 1.
void ScheduleBuilder::ChooseTiles(size_t rank) {
  int shared_bytes = 0;
  for (Stream& stream : s_.streams) {
    const int bytes = kTile * (kTile * ElementBytes(stream) + std::max(ElementBytes(stream), 4));
    if (!stream.tensor || stream.written || shared_bytes + bytes > kSharedBytes) continue;
    for (size_t dim = 1; dim < (s_.tiled ? 2 : rank) && !stream.transposed; ++dim) {
      const SymBool large = Min(s_.sizes[0], s_.sizes[dim]) >= kLeastTiledSize;
      const SymBool scattered = stream.strides[0] > 1;
      if (!Holds(stream.strides[dim] == 1 && scattered && large)) continue;
      std::swap(s_.sizes[1], s_.sizes[dim]);
      for (Stream& each : s_.streams) std::swap(each.strides[1], each.strides[dim]);
      s_.tiled = stream.transposed = true;
      shared_bytes += bytes;
    }
  }
}

Access ScheduleBuilder::ChooseAccess(const Stream& stream) {
  if (s_.width == 1 || s_.width * LaneBytes(stream) > kVectorBytes) return Access::kStrided;
  if (stream.strides[0].Is(0)) return Access::kBroadcast;
  const size_t dim = stream.transposed ? 1 : 0;
  if (!Holds(IsAdjacent(stream, dim))) {
    return Holds(stream.strides[dim] == 0) ? Access::kBroadcast : Access::kStrided;
  }
  const bool aligned = Holds(RunsAreAligned(stream, dim, s_.width)) &&
                       plan_.Aligned(*stream.tensor, s_.width * ElementBytes(stream));
  return aligned ? Access::kVector : Access::kUnaligned;
}

void ScheduleBuilder::ChooseAccesses() {
  for (Stream& stream : s_.streams) {
    if (stream.tensor) stream.access = ChooseAccess(stream);
    if (stream.written && stream.access != Access::kVector) stream.access = Access::kStrided;
  }
}

int ElementBytes(const Stream& stream) { return stream.tensor ? SizeOf(stream.tensor->dtype) : 0; }

int LaneBytes(const Stream& stream) {
  return !stream.written && stream.strides[0].Is(0) ? 0 : ElementBytes(stream);
}

bool HasSmallCount(std::span<const SymInt> sizes) {
  SymInt count = 1;
  for (const SymInt size : sizes) count = count * Max(size, 1);
  return static_cast<bool>(count < kSmallLimit);
}

Schedule ChooseSchedule(std::span<const SymInt> sizes, std::span<const int> order,
                        std::vector<Stream> streams, size_t instructions, PlanBuilder& plan) {
  const int most_elements = static_cast<int>(
      std::bit_floor(std::clamp<size_t>(kMostInstructions / instructions, 1, kTileElements)));
  Schedule s;
  ScheduleBuilder builder(s, sizes, std::move(streams), Product(sizes) == 0, plan);
  builder.Merge(order);
  builder.ChooseWidth(most_elements);
  if (most_elements == kTileElements) builder.ChooseTiles(s.sizes.size());
  builder.ChooseAccesses();
  s.slots = s.tiled ? kTileElements / s.width : ChooseSlots(s, most_elements, plan);

  s.steps = s.sizes;
  s.steps[0] = CeilDiv(s.sizes[0], s.tiled ? kTile : s.width);
  if (s.tiled) s.steps[1] = CeilDiv(s.sizes[1], kTile);
  s.blocks = CeilDiv(Product(s.steps), s.tiled ? 1 : kThreads * s.slots);
  return s;
}

void AddSettings(const Schedule& schedule, PlanBuilder& plan) {
  plan.Setting("dimensions", std::to_string(schedule.sizes.size()));
  plan.Setting("index_bits", schedule.small ? "32" : "64");
  plan.Setting("run_width", std::to_string(schedule.width));
  plan.Setting("runs_per_thread", std::to_string(schedule.slots));
  for (const Stream& stream : schedule.streams) {
    if (!stream.tensor) continue;
    static const std::map<Access, std::string_view> kAccesses = {{Access::kVector, "vector"},
                                                                 {Access::kUnaligned, "unaligned"},
                                                                 {Access::kBroadcast, "broadcast"},
                                                                 {Access::kStrided, "strided"}};
    plan.Setting(
        (stream.written ? "write." : "read.") + stream.tensor->name,
        fmt::format("{}{}", stream.transposed ? "transposed " : "", kAccesses.at(stream.access)));
  }
}

}  // namespace kcd::pointwise
