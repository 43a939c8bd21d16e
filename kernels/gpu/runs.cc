#include "kernels/gpu/runs.h"

#include <algorithm>
#include <utility>

namespace kcd::gpu {
namespace {

using fused::Access;
using fused::Stream;
using Kind = ir::Move::Kind;

bool RowsStartAligned(const Stream& stream) {
  return std::ranges::all_of(std::span(stream.strides).subspan(1),
                             [](SymInt stride) { return stride.Is(0); });
}

}  // namespace

RowParts::RowParts(fused::KernelBuilder& builder, const fused::Schedule& schedule, Values at) {
  at[0] = builder.Index(0);
  const Value start = builder.Offset(at, builder.stream(schedule.aligned_to.value_or(0)).strides);
  const Value size = builder.Index(schedule.sizes[0]);
  head = (at[0] - start) % schedule.width;
  strays = head + (size - head) % schedule.width;
  covered = size - strays;
}

int RowParts::MostStrays(const fused::Schedule& schedule, const fused::Body& body) {
  if (!schedule.aligned_to) return 0;
  return (RowsStartAligned(body.streams[*schedule.aligned_to]) ? 1 : 2) * (schedule.width - 1);
}

Value RowParts::Stray(Value number) const {
  return Select(number < head, number, number + covered);
}

Runs::Runs(fused::KernelBuilder& builder, const fused::Schedule& schedule, int width, int slots,
           Locator locate, size_t dim)
    : b_(builder),
      s_(schedule),
      width_(width),
      slots_(slots),
      locate_(std::move(locate)),
      dim_(dim) {}

void Runs::ForEach(const std::function<void(Value, Value)>& visit) const {
  b_.Unrolled(slots_,
              [&](Value slot) { b_.Unrolled(width_, [&](Value lane) { visit(slot, lane); }); });
}

bool Runs::IsVector(size_t stream) const {
  return width_ > 1 && b_.stream(stream).access == Access::kVector;
}

int Runs::LanesOf(size_t stream) const {
  return b_.stream(stream).access == Access::kBroadcast ? 1 : width_;
}

bool Runs::CanCompute(NodeId node) const {
  const fused::Body& body = b_.body();
  const fused::Sources sources = body.SourcesOf({&node, 1});
  const auto has_stream = [&](size_t i) {
    const Stream& stream = body.streams[i];
    return !stream.tensor || stream.per_row || Has(stream.node);
  };
  const auto has_fold = [&](size_t i) {
    return !body.folds[i].IsScan() || Has(body.folds[i].results[0]);
  };
  return std::ranges::all_of(sources.streams, has_stream) &&
         std::ranges::all_of(sources.folds, has_fold);
}

std::pair<Value, Value> Runs::OffsetOf(size_t stream, const Spot& spot, Value lane) const {
  const Stream& own = b_.stream(stream);
  const Value further = spot.further.value_or(b_.Index(0));
  if (!own.unflattened.empty()) {
    const Values at = b_.Unravel(spot.at[0] + further + lane, s_.unflattened);
    return {b_.Offset(at, own.unflattened), b_.Index(0)};
  }
  const Value start = b_.Offset(spot.at, own.strides);
  const Value gain = further * b_.Index(own.strides[spot.further_dim]);
  const Value step = lane * b_.Index(own.strides[dim_]);
  const bool gains_constant = own.strides[spot.further_dim].IsConstant();
  const bool steps_constant = own.strides[dim_].IsConstant();
  const Value zero = b_.Index(0);
  return {start + (gains_constant ? zero : gain) + (steps_constant ? zero : step),
          (gains_constant ? gain : zero) + (steps_constant ? step : zero)};
}

// An element that does not exist reads as 0.
ir::Array Runs::Declare(size_t stream) {
  const std::vector<size_t> members =
      IsVector(stream) ? b_.stream(stream).interleaved : std::vector{stream};
  const int count = static_cast<int>(members.size());
  const int lanes = LanesOf(stream);
  const DType dtype = b_.StorageType(stream);
  const ir::Array array = IsVector(stream) ? b_.Packed(dtype, slots_ * lanes * count)
                                           : b_.Private(dtype, slots_ * lanes, /*zeroed=*/true);
  for (int member = 0; member < count; ++member) {
    Bind(b_.stream(members[member]).node,
         [&b = b_, array, lanes, count, member](Value slot, Value lane) {
           return b.Read(array[(lanes == 1 ? slot : slot * lanes + lane) * count + member]);
         });
  }
  return registers_[members[0]] = array;
}

void Runs::LoadRun(size_t stream, Value slot, const Spot& spot, bool last_use) const {
  const Stream& own = b_.stream(stream);
  const ir::Array array = registers_.at(stream);
  const auto place = [&](Value lane, int skipped) {
    auto [index, displacement] = OffsetOf(stream, spot, lane);
    if (own.shift >= 0) index = index + Compute(own.shift, slot, lane);
    return b_.Memory(stream).At(index, displacement + skipped);
  };
  if (!IsVector(stream)) {
    b_.Unrolled(LanesOf(stream), [&](Value lane) {
      b_.Write(array[slot * LanesOf(stream) + lane], b_.Read(place(lane, 0)));
    });
    return;
  }
  const int count = width_ * static_cast<int>(own.interleaved.size());
  const int at_once = AccessBytes(own, width_) / own.ElementBytes();
  for (int first = 0; first < count; first += at_once) {
    // The run's other accesses share this one's sectors.
    b_.Move(array[slot * count + first], place(b_.Int(0), first), at_once,
            last_use && at_once == count ? Kind::kLastUse : Kind::kPlain);
  }
}

void Runs::Load(std::span<const size_t> streams, std::span<const size_t> last_uses) {
  for (std::vector<size_t> ready; true; ready.clear()) {
    for (const size_t i : streams) {
      const Stream& stream = b_.stream(i);
      if (!stream.tensor || Has(stream.node) || stream.transposed != (dim_ != 0)) continue;
      const size_t first = IsVector(i) ? stream.interleaved[0] : i;
      if (std::ranges::count(ready, first) == 0 && (stream.shift < 0 || CanCompute(stream.shift))) {
        ready.push_back(first);
      }
    }
    if (ready.empty()) return;
    for (const size_t i : ready) Declare(i);
    b_.Unrolled(slots_, [&](Value slot) {
      const Spot spot = Locate(slot);
      b_.If(spot.exists, [&] {
        for (const size_t i : ready) LoadRun(i, slot, spot, std::ranges::count(last_uses, i) != 0);
      });
    });
    // Or else each element is widened beside its load, which then holds up the next.
    for (const size_t i : ready) {
      if (IsVector(i) || slots_ == 1 || b_.stream(i).ElementBytes() != 2) continue;
      b_.Unrolled(slots_ * LanesOf(i),
                  [&](Value n) { b_.Call(ir::Intrinsic::kConceal, {registers_[i][n]}); });
    }
  }
}

void Runs::Save(size_t stream, const Stash& stash) {
  const ir::Array array = registers_.at(stream);
  b_.Unrolled(slots_, [&](Value slot) {
    if (IsVector(stream)) {
      b_.Move(stash(slot), array[slot * width_], width_);
    } else {
      b_.Write(stash(slot), b_.Read(array[slot]));
    }
  });
}

void Runs::Restore(size_t stream, const Stash& stash) {
  const ir::Array array = Declare(stream);
  b_.Unrolled(slots_, [&](Value slot) {
    if (IsVector(stream)) {
      b_.Move(array[slot * width_], stash(slot), width_);
    } else {
      b_.Write(array[slot], b_.Read(stash(slot)));
    }
  });
}

Values Runs::Compute(std::span<const NodeId> roots, Value slot, Value lane) const {
  const std::vector<Stream>& streams = b_.body().streams;
  return b_.Compute(roots, [&](NodeId id) -> std::optional<Value> {
    if (const auto found = readers_.find(id); found != readers_.end()) {
      return found->second(slot, lane);
    }
    if (b_.body().graph[id].op != expr::Op::kVariable) return std::nullopt;
    const auto coordinate = std::ranges::find_if(
        streams, [&](const Stream& each) { return each.node == id && !each.tensor; });
    if (coordinate == streams.end()) return std::nullopt;
    const auto [index, displacement] = OffsetOf(coordinate - streams.begin(), Locate(slot), lane);
    return index + displacement;
  });
}

Value Runs::Compute(NodeId root, Value slot, Value lane) const {
  return Compute({&root, 1}, slot, lane)[0];
}

void Runs::StoreRun(size_t stream, Value slot, ir::Array values,
                    std::optional<ir::Array> shifts) const {
  const Stream& own = b_.stream(stream);
  const auto place = [&](Value lane, int skipped) {
    auto [index, displacement] = OffsetOf(stream, Locate(slot), lane);
    if (shifts) index = index + b_.Read((*shifts)[Number(slot, lane)]);
    return b_.Memory(stream).At(index, displacement + skipped);
  };
  if (IsVector(stream)) {
    const int count = width_ * static_cast<int>(own.interleaved.size());
    const int at_once = AccessBytes(own, width_) / own.ElementBytes();
    for (int first = 0; first < count; first += at_once) {
      b_.Move(place(b_.Int(0), first), values[slot * count + first], at_once,
              own.Scatters() ? Kind::kAdd : Kind::kPlain);
    }
    return;
  }
  b_.Unrolled(width_, [&](Value lane) {
    const Value value = b_.Read(values[Number(slot, lane)]);
    if (!own.Scatters()) return b_.Write(place(lane, 0), value);
    const bool adds = own.role == Stream::Role::kScatterAdd;
    b_.Call(adds ? ir::Intrinsic::kAtomicAdd : ir::Intrinsic::kAtomicMax, {place(lane, 0)},
            {value});
  });
}

void Runs::Write(std::span<const size_t> outputs, NodeId faults) const {
  // Where each root waits until all are computed: in a buffer that `count` of them share in turn.
  struct Target {
    ir::Array array;
    int count = 1;
    int member = 0;
  };
  std::vector<NodeId> roots;
  std::vector<Target> targets;
  std::map<size_t, ir::Array> values;
  std::map<size_t, ir::Array> shifts;
  for (const size_t i : outputs) {
    const Stream& stream = b_.stream(i);
    const std::vector<size_t> members = IsVector(i) ? stream.interleaved : std::vector{i};
    const int count = static_cast<int>(members.size());
    if (!values.contains(members[0])) {
      values[members[0]] =
          b_.Private(expr::ComputeType(b_.StorageType(i)), slots_ * width_ * count);
    }
    roots.push_back(stream.node);
    targets.push_back({values[members[0]], count,
                       static_cast<int>(std::ranges::find(members, i) - members.begin())});
    if (stream.shift < 0) continue;
    roots.push_back(stream.shift);
    targets.push_back({shifts[i] = b_.Private(s_.IndexType(), slots_ * width_)});
  }
  if (faults >= 0) roots.push_back(faults);

  ForEach([&](Value slot, Value lane) {
    const Values results = Compute(roots, slot, lane);
    for (size_t i = 0; i < targets.size(); ++i) {
      const auto& [array, count, member] = targets[i];
      b_.Write(array[Number(slot, lane) * count + member], results[i]);
    }
    if (faults >= 0) b_.NoteFaults(Select(Locate(slot).exists, results.back(), b_.Int(0)));
  });
  b_.Unrolled(slots_, [&](Value slot) {
    b_.If(Locate(slot).exists, [&] {
      for (const auto& [i, array] : values) {
        StoreRun(i, slot, array, shifts.contains(i) ? std::optional(shifts[i]) : std::nullopt);
      }
    });
  });
}

}  // namespace kcd::gpu
