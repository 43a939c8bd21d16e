#include "kernels/host/accumulator.h"

namespace kcd::host {
namespace {

using LoopKind = ir::Loop::Kind;

// Where runs lie along the row, each of this many states takes every kLanes-th element. They are
// two or more vectors, so that one's latency hides the other's.
constexpr int kLanes = 32;
// The lanes stay in memory, so each trip there should take several elements.
constexpr int kTree = 8;

}  // namespace

Accumulator::Accumulator(fused::KernelBuilder& builder, const HostSchedule& schedule,
                         const fused::Folded& fold, Value rows)
    : b_(&builder),
      by_row_(schedule.by_row),
      states_(builder, {builder, builder.body(), fold, /*wide=*/true},
              by_row_ ? kLanes : schedule.run, std::nullopt) {
  const bool has_lanes = by_row_ && !fold.IsScan();
  builder.For(LoopKind::kOverlapped, has_lanes ? builder.Int(kLanes) : rows,
              [&](Value i) { states_.Write(i, states_.folding().Identity()); });
  if (has_lanes)
    run_.emplace(builder, fused::Folding(builder, builder.body(), fold), schedule.run,
                 std::nullopt);
}

void Accumulator::Add(Value i, Value element, Value position) const {
  if (run_) {
    run_->Write(i, run_->folding().Of(element, position));
  } else {
    states_.Merge(i, states_.folding().Of(element, position));
  }
}

void Accumulator::EndStep(Value length) const {
  if (!run_) return;
  const auto take = [&](Value first, Value lanes, int count) {
    b_->For(LoopKind::kOverlapped, lanes, [&](Value lane) {
      std::vector<fused::State> tree;
      tree.reserve(count);
      for (int64_t n = 0; n < count; ++n) tree.push_back(run_->Read(first + lane + n * kLanes));
      for (int half = count / 2; half > 0; half /= 2) {
        for (int n = 0; n < half; ++n) tree[n] = run_->folding().Merge(tree[n], tree[n + half]);
      }
      tree[0][0] = tree[0][0].As(states_.folding().Identity()[0].dtype());
      states_.Merge(lane, tree[0]);
    });
  };
  // The ranges let the compiler know that no index wraps, without which it vectorises nothing.
  const Value bounded = Min(Max(length, 0), run_->count());
  const Value trees = bounded / (int64_t{kTree} * kLanes);
  b_->For(LoopKind::kSerial, trees,
          [&](Value n) { take(n * (int64_t{kTree} * kLanes), b_->Int(kLanes), kTree); });
  b_->For(LoopKind::kSerial, trees * (int64_t{kTree} * kLanes), bounded, b_->Int(kLanes),
          [&](Value first) { take(first, Min(bounded - first, kLanes), 1); });
}

void Accumulator::EndRow() const {
  for (int half = kLanes / 2; run_ && half > 0; half /= 2) {
    b_->For(LoopKind::kOverlapped, b_->Int(half),
            [&](Value lane) { states_.Merge(lane, states_.Read(lane + half)); });
  }
}

void Accumulator::Scan(ir::Array elements, Value length) const {
  const bool backward = by_row_ && states_.folding().fold().form == fused::Folded::Form::kSuffix;
  b_->For(by_row_ ? LoopKind::kSerial : LoopKind::kOverlapped, length, [&](Value trip) {
    const Value i = backward ? length - 1 - trip : trip;
    const Value element = b_->Read(elements[i]);
    states_.Merge(by_row_ ? b_->Int(0) : i, states_.folding().Of(element, element));
    b_->Write(elements[i], Result(i));
  });
}

Value Accumulator::Result(Value i) const {
  return states_.folding().Results(states_.Read(by_row_ ? b_->Int(0) : i))[0];
}

}  // namespace kcd::host
