#include "kernels/fused/schedule.h"

#include <algorithm>
#include <bit>
#include <map>
#include <ranges>
#include <utility>

namespace kcd::fused {
namespace {

constexpr int kSharedBytes = 48 << 10;
constexpr int kMostInterleaved = 8;
// In a row of fewer runs than this, strays would be too large a share of the work.
constexpr int kLeastRunsBesideStrays = 32;

// Whether the two may be parts of one interleaved access, as far as the example shows.
bool AreAlike(const Stream& a, const Stream& b) {
  return b.tensor && b.shift < 0 && !b.transposed && a.role == b.role && a.per_row == b.per_row &&
         a.tensor->in_workspace == b.tensor->in_workspace && a.tensor->index == b.tensor->index &&
         a.tensor->dtype == b.tensor->dtype && Examples(a.strides) == Examples(b.strides);
}

int Interleaving(const Stream& stream) { return static_cast<int>(stream.interleaved.size()); }

}  // namespace

ScheduleBuilder::ScheduleBuilder(Schedule& schedule, Problem& problem, PlanBuilder& plan)
    : s_(schedule),
      problem_(problem),
      streams_(problem.body.streams),
      empty_(problem.CountOf(problem.Kept()) == 0),
      plan_(plan) {
  SymInt last = 0;
  bool shifts_are_small = true;
  for (Stream& stream : streams_) {
    if (stream.tensor) last = Max(last, LastOffset(*stream.tensor));
    if (stream.shift >= 0) {
      shifts_are_small &= problem.body.graph[stream.shift].dtype == DType::kInt32;
    }
    given_.push_back(std::exchange(stream.strides, {}));
  }
  s_.small =
      shifts_are_small && HasSmallCount(problem.sizes) && static_cast<bool>(last < kSmallLimit);
}

bool ScheduleBuilder::Holds(SymBool condition) {
  const bool answer = empty_.example() || condition.example();
  static_cast<void>(static_cast<bool>((answer ? condition : !condition) || empty_));
  return answer;
}

void ScheduleBuilder::Merge(std::span<const int> order) {
  const size_t before = s_.sizes.size();
  for (const int dim : std::views::reverse(order)) {
    const SymInt size = problem_.sizes[dim];
    bool merges = s_.sizes.size() > before;
    if (merges) {
      SymBool continues = true;
      for (size_t i = 0; i < given_.size(); ++i) {
        continues = continues && given_[i][dim] == streams_[i].strides.back() * s_.sizes.back();
      }
      merges = Holds(continues || Min(size, s_.sizes.back()) <= 1);
    }
    for (size_t i = 0; i < given_.size(); ++i) {
      std::vector<SymInt>& strides = streams_[i].strides;
      if (merges) strides.back() = Select(s_.sizes.back() == 1, given_[i][dim], strides.back());
      if (!merges) strides.push_back(given_[i][dim]);
    }
    if (merges) s_.sizes.back() = s_.sizes.back() * size;
    if (!merges) s_.sizes.push_back(size);
  }
  if (order.empty()) {
    s_.sizes.emplace_back(1);
    for (Stream& stream : streams_) stream.strides.emplace_back(0);
  }
}

void ScheduleBuilder::FindInputsOfRows(size_t first, size_t end) {
  for (Stream& stream : streams_) {
    if (!stream.IsInput() || stream.shift >= 0) continue;
    const auto strides = std::span(stream.strides).subspan(first, end - first);
    SymBool is_constant = true;
    SymBool is_short = true;
    for (size_t dim = first; dim < end; ++dim) {
      is_constant = is_constant && stream.strides[dim] == 0;
      is_short = is_short && s_.sizes[dim] <= 1;
    }
    // Every input is the same along a row of one element, which needs no variant for that.
    stream.per_row = std::ranges::all_of(strides, [](SymInt stride) { return stride.Is(0); }) ||
                     (!empty_.example() && Holds(is_constant && !is_short));
    if (stream.per_row) std::ranges::fill(strides, 0);
  }
}

// Brings the dimension along which a transposed stream is contiguous to position `first`.
void ScheduleBuilder::ChooseTiles(size_t first, size_t end, bool of_outputs) {
  s_.tile_dim = first;
  int shared_bytes = 0;
  for (Stream& stream : streams_) {
    const int bytes =
        kLargestTile * (kLargestTile * stream.ElementBytes() + std::max(stream.ElementBytes(), 4));
    const bool may_turn = stream.IsInput() || (of_outputs && stream.role == Stream::Role::kOutput);
    if (!stream.tensor || !may_turn || stream.shift >= 0 || stream.per_row ||
        shared_bytes + bytes > kSharedBytes) {
      continue;
    }
    for (size_t dim = first; dim < (s_.tiled ? first + 1 : end) && !stream.transposed; ++dim) {
      const SymBool large = Min(s_.sizes[0], s_.sizes[dim]) >= kLeastTiledSize;
      const SymBool scattered = stream.strides[0] > 1;
      if (!Holds(stream.strides[dim] == 1 && scattered && large)) continue;
      std::swap(s_.sizes[first], s_.sizes[dim]);
      for (Stream& each : streams_) std::swap(each.strides[first], each.strides[dim]);
      s_.tiled = stream.transposed = true;
      shared_bytes += bytes;
    }
  }
}

// The two halves of each pair in a rotary embedding, say, or the three channels of a pixel.
void ScheduleBuilder::FindInterleaved() {
  for (size_t i = 0; i < streams_.size(); ++i) streams_[i].interleaved = {i};
  for (size_t i = 0; i < streams_.size(); ++i) {
    const Stream& first = streams_[i];
    const int64_t count = first.strides[0].example();
    if (count < 2 || count > kMostInterleaved || !first.tensor || !AreAlike(first, first) ||
        Interleaving(first) > 1) {
      continue;
    }
    std::vector<size_t> members = {i};
    SymBool alternate = first.strides[0] == count;
    while (std::ssize(members) < count) {
      const int64_t gap = std::ssize(members) * first.ElementBytes();
      const auto next = std::ranges::find_if(streams_, [&](const Stream& other) {
        return AreAlike(first, other) && Interleaving(other) == 1 &&
               other.tensor->byte_offset.example() == first.tensor->byte_offset.example() + gap;
      });
      if (next == streams_.end()) break;
      members.push_back(next - streams_.begin());
      alternate = alternate && next->tensor->byte_offset == first.tensor->byte_offset + gap;
      for (size_t dim = 0; dim < s_.sizes.size(); ++dim) {
        alternate = alternate && next->strides[dim] == first.strides[dim];
      }
    }
    if (std::ssize(members) < count || !Holds(alternate)) continue;
    for (const size_t member : members) streams_[member].interleaved = members;
  }
}

// Whether the elements of a run can have different shifts.
bool ScheduleBuilder::ShiftVaries(const Stream& stream) {
  if (stream.shift < 0) return false;
  const Sources sources = problem_.body.SourcesOf({&stream.shift, 1});
  return !sources.folds.empty() || std::ranges::any_of(sources.streams, [&](size_t i) {
    return !streams_[i].unflattened.empty() || !Holds(streams_[i].strides[0] == 0);
  });
}

// The outputs decide. L1 makes up for small, scattered loads, but nothing does for such stores.
std::vector<size_t> ScheduleBuilder::Deciders() {
  std::vector<size_t> deciders = problem_.body.Outputs(/*for_rows=*/false);
  std::erase_if(deciders, [&](size_t i) {
    return streams_[i].interleaved[0] != i || streams_[i].Scatters() || streams_[i].transposed;
  });
  return deciders;
}

SymBool ScheduleBuilder::IsAdjacent(const Stream& stream, size_t dim) const {
  return stream.strides[dim] == Interleaving(stream) || s_.sizes[dim] == 1;
}

// Whether every run along `dim` is aligned for its accesses, given that the tensor's start is.
SymBool ScheduleBuilder::RunsAreAligned(const Stream& stream, size_t dim) const {
  const int unit = AccessBytes(stream, s_.WidthOf(stream)) / stream.ElementBytes();
  SymBool aligned = true;
  for (const SymInt step : stream.shift_units) aligned = aligned && step % unit == 0;
  for (size_t other = 0; other < s_.sizes.size(); ++other) {
    if (other == dim) continue;
    SymInt stride = stream.strides[other];
    // A row's runs start further on by as much as the other stream's row is out of line.
    if (s_.aligned_to)
      stride = stride - streams_[*s_.aligned_to].strides[other] * Interleaving(stream);
    aligned = aligned && stride % unit == 0;
  }
  return aligned;
}

SymBool ScheduleBuilder::AreVectors(std::span<const size_t> streams) const {
  SymBool fits = true;
  for (const size_t i : streams) {
    const Stream& stream = streams_[i];
    const bool starts_aligned =
        std::cmp_greater_equal(stream.tensor->example_alignment, AccessBytes(stream, s_.width));
    fits = fits && IsAdjacent(stream, 0) && RunsAreAligned(stream, 0) && SymBool(starts_aligned);
  }
  return fits;
}

bool ScheduleBuilder::TryStrays(std::span<const size_t> deciders) {
  // With no output to suit, the first input that is large and contiguous leads.
  const auto leads = [](const Stream& stream) {
    return stream.tensor && stream.IsInput() && !stream.cached && stream.shift < 0 &&
           stream.strides[0].example() == 1;
  };
  const size_t leader =
      deciders.empty() ? std::ranges::find_if(streams_, leads) - streams_.begin() : deciders[0];
  const bool is_one_row = s_.sizes.size() == 1;
  if (leader == streams_.size() || (!is_one_row && Interleaving(streams_[leader]) > 1))
    return false;
  s_.aligned_to = leader;
  const SymBool is_long =
      is_one_row ? true : s_.sizes[0] >= int64_t{kLeastRunsBesideStrays} * s_.width;
  if (Holds(is_long && AreVectors(deciders.empty() ? std::span(&leader, 1) : deciders)))
    return true;
  s_.aligned_to.reset();
  return false;
}

// For short, odd rows whose outputs have no gaps: a bias on 7 by 7 images, say.
bool ScheduleBuilder::TryFlattening(std::span<const size_t> deciders) {
  const auto is_dense = [&](const Stream& stream) {
    SymBool dense = Interleaving(stream) == 1;
    SymInt stride = 1;
    for (size_t dim = 0; dim < s_.sizes.size(); ++dim) {
      dense = dense && stream.strides[dim] == std::exchange(stride, stride * s_.sizes[dim]);
    }
    return dense;
  };
  SymBool fits = !deciders.empty();
  for (const size_t i : deciders) {
    const uint32_t alignment = streams_[i].tensor->example_alignment;
    fits = fits && is_dense(streams_[i]) &&
           SymBool(std::cmp_greater_equal(alignment, AccessBytes(streams_[i], s_.width)));
  }
  if (!Holds(fits)) return false;
  for (Stream& stream : streams_) {
    if (!Holds(is_dense(stream))) stream.unflattened = stream.strides;
    stream.strides = {1};
  }
  s_.unflattened = std::exchange(s_.sizes, {Product(s_.sizes)});
  s_.aligned_to = deciders[0];
  return true;
}

void ScheduleBuilder::ChooseWidth(int most_elements, Ragged ragged) {
  FindInterleaved();
  // A run is 16 bytes of the widest stream that moves much memory.
  int widest = 1;
  for (const Stream& stream : streams_) {
    const bool is_sum =
        stream.role == Stream::Role::kRowOutput || stream.role == Stream::Role::kColumnSum;
    if (is_sum || stream.cached) continue;
    const int count = std::has_single_bit(stream.interleaved.size()) ? Interleaving(stream) : 1;
    widest = std::max(widest, std::min(stream.ElementBytes() * count, kVectorBytes));
  }
  const int full = s_.sizes[0].Is(1) ? 1 : std::min(kVectorBytes / widest, most_elements);
  const std::vector<size_t> deciders = Deciders();
  const auto is_whole = [&](int width) {
    s_.width = width;
    return width == 1 || Holds(s_.sizes[0] % width == 0 && AreVectors(deciders));
  };
  const auto fits_ragged = [&](int width) {
    s_.width = width;
    if (ragged == Ragged::kNarrow || s_.tiled) return false;
    return TryStrays(deciders) ||
           (ragged == Ragged::kStraysOrFlatten && s_.sizes.size() > 1 && TryFlattening(deciders));
  };
  // Single elements are the better way to move a transposed stream that is out of line.
  const auto is_crosswise_whole = [&] {
    SymBool whole = s_.sizes[s_.tile_dim] % s_.crosswise_width == 0;
    for (const Stream& stream : streams_) {
      if (stream.transposed) whole = whole && RunsAreAligned(stream, s_.tile_dim);
    }
    return s_.crosswise_width == 1 || Holds(whole);
  };
  if (s_.tiled) {
    for (s_.crosswise_width = full; !is_crosswise_whole();) s_.crosswise_width /= 2;
  }
  // One row always has strays, so that its length needs no guard.
  const bool is_one_row = s_.sizes.size() == 1 && ragged != Ragged::kNarrow;
  for (int width = full;; width /= 2) {
    if (width > 1 && is_one_row && fits_ragged(width)) break;
    if (is_whole(width) || (!is_one_row && fits_ragged(width))) break;
  }

  for (size_t i = 0; i < streams_.size(); ++i) {
    if (!streams_[i].tensor || streams_[i].interleaved[0] != i) continue;
    const Access access = ChooseAccess(streams_[i]);
    for (const size_t member : std::vector(streams_[i].interleaved)) {
      Stream& stream = streams_[member];
      stream.access = access;
      if (access == Access::kStrided) {
        stream.interleaved = {member};
      } else {
        stream.strides[stream.transposed ? s_.tile_dim : 0] =
            access == Access::kBroadcast ? 0 : Interleaving(stream);
      }
    }
  }
}

Access ScheduleBuilder::ChooseAccess(const Stream& stream) {
  if (!stream.unflattened.empty() || ShiftVaries(stream)) return Access::kStrided;
  const size_t dim = stream.transposed ? s_.tile_dim : 0;
  if (stream.strides[dim].Is(0) || !Holds(IsAdjacent(stream, dim))) {
    const bool is_broadcast = stream.IsInput() && Holds(stream.strides[dim] == 0);
    return is_broadcast ? Access::kBroadcast : Access::kStrided;
  }
  const int bytes = AccessBytes(stream, s_.WidthOf(stream));
  if (s_.WidthOf(stream) > 1 && bytes >= 4 && stream.role != Stream::Role::kScatterMax &&
      Holds(RunsAreAligned(stream, dim)) && plan_.Aligned(*stream.tensor, bytes)) {
    return Access::kVector;
  }
  return Interleaving(stream) == 1 ? Access::kUnaligned : Access::kStrided;
}

int AccessBytes(const Stream& stream, int width) {
  const int bytes = width * Interleaving(stream) * stream.ElementBytes();
  return std::min(bytes & -bytes, kVectorBytes);
}

bool HasSmallCount(std::span<const SymInt> sizes) {
  SymInt count = 1;
  for (const SymInt size : sizes) count = count * Max(size, 1);
  return static_cast<bool>(count < kSmallLimit);
}

void AddSettings(const Schedule& schedule, std::span<const Stream> streams, PlanBuilder& plan) {
  plan.Setting("dimensions", std::to_string(schedule.sizes.size()));
  plan.Setting("index_bits", schedule.small ? "32" : "64");
  plan.Setting("run_width", std::to_string(schedule.width));
  for (const Stream& stream : streams) {
    if (!stream.tensor) continue;
    static const std::map<Access, std::string_view> kAccesses = {{Access::kVector, "vector"},
                                                                 {Access::kUnaligned, "unaligned"},
                                                                 {Access::kBroadcast, "broadcast"},
                                                                 {Access::kStrided, "strided"}};
    const std::string_view form = stream.transposed          ? "transposed "
                                  : Interleaving(stream) > 1 ? "interleaved "
                                                             : "";
    plan.Setting((stream.IsInput() ? "read." : "write.") + stream.tensor->name,
                 fmt::format("{}{}", form, kAccesses.at(stream.access)));
  }
}

}  // namespace kcd::fused
