#include "kernels/gpu/tiles.h"

#include <algorithm>
#include <utility>

namespace kcd::gpu {
namespace {

int WidthAlong(size_t dim, const fused::Schedule& s) {
  return dim == 0 ? s.width : s.crosswise_width;
}

// Where in a square a run along `dim` starts: along the runs, and across them.
Value Along(size_t dim, ir::Builder& b, const fused::Schedule& s) {
  return b.Thread() * WidthAlong(dim, s) % s.tile;
}
Value Across(size_t dim, ir::Builder& b, const fused::Schedule& s, Value slot) {
  const int width = WidthAlong(dim, s);
  return b.Thread() * width / s.tile + slot * (kThreads * width / s.tile);
}

// The padding puts the elements of a column in different banks.
int Pitch(const fused::Schedule& s, const fused::Stream& stream) {
  return s.tile + std::max(4 / stream.ElementBytes(), 1);
}

Runs RunsAlong(size_t dim, fused::KernelBuilder& b, const fused::Schedule& s,
               const Values& square) {
  const auto locate = [&b, &s, square, dim, other = s.tile_dim - dim](Value slot) {
    Values at = square;
    at[dim] = at[dim] * s.tile + Along(dim, b, s);
    at[other] = at[other] * s.tile + Across(dim, b, s, slot);
    return Spot{at, (at[dim] < b.Index(s.sizes[dim])) & (at[other] < b.Index(s.sizes[other]))};
  };
  const int width = WidthAlong(dim, s);
  return {b, s, width, ElementsOfTile(s.tile) / width, locate, dim};
}

}  // namespace

void ChooseTileSide(fused::Schedule& schedule, fused::ScheduleBuilder& builder, int most_elements,
                    size_t instructions, PlanBuilder& plan) {
  // A large square moves whole cache lines, but leaves room for few threads, and makes few blocks.
  constexpr size_t kMostInstructions = 40;
  constexpr int64_t kFewElements = 1 << 20;
  constexpr int kLarge = fused::kLargestTile;
  if (!schedule.tiled) return;
  schedule.tile = kLarge / 2;
  if (most_elements < ElementsOfTile(kLarge)) return;
  const bool is_large =
      instructions <= kMostInstructions && builder.Holds(Product(schedule.sizes) > kFewElements);
  schedule.tile = plan.Choose("tile", {is_large ? kLarge : kLarge / 2, kLarge, kLarge / 2});
}

Runs TileRuns(fused::KernelBuilder& builder, const fused::Schedule& schedule,
              const Values& square) {
  return RunsAlong(0, builder, schedule, square);
}

Transposer::Transposer(fused::KernelBuilder& builder, const fused::Schedule& schedule)
    : b_(builder), s_(schedule) {
  for (size_t i = 0; i < b_.body().streams.size(); ++i) {
    if (!b_.stream(i).transposed) continue;
    tiles_[i] = b_.Shared(b_.StorageType(i), s_.tile * Pitch(s_, b_.stream(i)));
    b_.kernel().transposes = true;
  }
}

ir::Place Transposer::PlaceOf(size_t stream, bool crosswise, Value slot, Value lane) const {
  const size_t dim = crosswise ? s_.tile_dim : 0;
  Value line = Along(dim, b_, s_) + lane;
  Value place = Across(dim, b_, s_, slot);
  if (crosswise) std::swap(line, place);
  return tiles_.at(stream)[line * Pitch(s_, b_.stream(stream)) + place];
}

void Transposer::Load(std::span<const size_t> streams, const Values& square, Runs& runs) const {
  if (std::ranges::none_of(streams, [&](size_t i) { return tiles_.contains(i); })) return;
  Runs crosswise = RunsAlong(s_.tile_dim, b_, s_, square);
  crosswise.Load(streams);
  for (const size_t i : streams) {
    if (!tiles_.contains(i)) continue;
    crosswise.ForEach([&](Value slot, Value lane) {
      b_.Write(PlaceOf(i, true, slot, lane), crosswise.Compute(b_.stream(i).node, slot, lane));
    });
    runs.Bind(b_.stream(i).node,
              [this, i](Value slot, Value lane) { return b_.Read(PlaceOf(i, false, slot, lane)); });
  }
  b_.Call(ir::Intrinsic::kBarrier);
}

void Transposer::Write(std::vector<size_t> outputs, const Values& square, const Runs& runs) const {
  std::vector<size_t> turned;
  std::vector<NodeId> roots;
  for (const size_t i : outputs) {
    if (!tiles_.contains(i)) continue;
    turned.push_back(i);
    roots.push_back(b_.stream(i).node);
  }
  std::erase_if(outputs, [&](size_t i) { return tiles_.contains(i); });
  if (!turned.empty()) {
    runs.ForEach([&](Value slot, Value lane) {
      const Values values = runs.Compute(roots, slot, lane);
      for (size_t n = 0; n < turned.size(); ++n)
        b_.Write(PlaceOf(turned[n], false, slot, lane), values[n]);
    });
  }
  runs.Write(outputs, b_.body().faults);
  if (!turned.empty()) b_.Call(ir::Intrinsic::kBarrier);
  for (const size_t i : turned) {
    Runs crosswise = RunsAlong(s_.tile_dim, b_, s_, square);
    crosswise.Bind(b_.stream(i).node,
                   [&](Value slot, Value lane) { return b_.Read(PlaceOf(i, true, slot, lane)); });
    crosswise.Write({&i, 1}, -1);
  }
}

}  // namespace kcd::gpu
