#include "kernels/host/accumulator.h"

#include <algorithm>

namespace kcd::host {
namespace {

using fused::State;
using fused::States;
using LoopKind = ir::Loop::Kind;

// A row's lanes fill the widest vector, and end as one state in two rounds of this radix.
constexpr int kRadix = 4;
constexpr int64_t kLanes = int64_t{kRadix} * kRadix;
// The lanes stay in memory, so each trip there should take several elements.
constexpr int kLargeTree = 8;
constexpr int kSmallTree = kWholeRun / kLanes;
// How many steps down a column are added in float32.
constexpr int kRecentSteps = 16;

void Clear(ir::Builder& builder, const States& states, Value count) {
  builder.For(LoopKind::kOverlapped, count,
              [&](Value i) { states.Write(i, states.folding().Identity()); });
}

// Whether an element is its own state.
bool IsPlain(const fused::Folding& folding) { return folding.Identity().size() == 1; }

}  // namespace

Accumulator::Accumulator(fused::KernelBuilder& builder, const HostSchedule& schedule,
                         const fused::Folded& fold, Value rows, std::span<const Accumulator> others)
    : b_(&builder),
      s_(&schedule),
      rows_(rows),
      narrow_(builder, builder.body(), fold),
      states_(builder, {builder, builder.body(), fold, /*wide=*/true}, schedule.most_rows,
              std::nullopt) {
  Clear(builder, states_, schedule.by_row ? rows.Int(schedule.most_rows) : rows);
  if (fold.IsScan()) return;
  if (!schedule.by_row) {
    if (narrow_.Identity()[0].dtype() == states_.folding().Identity()[0].dtype()) return;
    Clear(builder, recent_.emplace(builder, narrow_, schedule.run, std::nullopt), rows);
    return;
  }
  lanes_.emplace(builder, states_.folding(), schedule.most_rows * kLanes, std::nullopt);
  Clear(builder, *lanes_, rows * kLanes);
  const auto alike = std::ranges::find_if(others, [&](const Accumulator& other) {
    return other.narrow_.fold().input == fold.input && IsPlain(other.narrow_) && IsPlain(narrow_);
  });
  shares_recent_ = alike != others.end();
  recent_ = shares_recent_ ? alike->recent_
                           : States(builder, narrow_, schedule.step_elements, std::nullopt);
}

void Accumulator::Add(Value row, Value i, Value element, Value position) const {
  if (!s_->by_row) {
    const States& to = recent_ ? *recent_ : states_;
    to.Merge(i, to.folding().Of(element, position));
  } else if (recent_ && !shares_recent_) {
    recent_->Write(row * b_->Index(s_->pitch) + i, narrow_.Of(element, position));
  }
}

State Accumulator::Widened(State state) const {
  state[0] = state[0].As(states_.folding().Identity()[0].dtype());
  return state;
}

State Accumulator::Tree(const fused::Folding& folding, int count,
                        const std::function<State(int64_t)>& get) const {
  std::vector<State> tree;
  tree.reserve(count);
  for (int n = 0; n < count; ++n) tree.push_back(get(n));
  for (int half = count / 2; half > 0; half /= 2) {
    for (int n = 0; n < half; ++n) tree[n] = folding.Merge(tree[n], tree[n + half]);
  }
  return Widened(tree[0]);
}

void Accumulator::Flush() const {
  if (!recent_) return;
  b_->For(LoopKind::kOverlapped, rows_, [&](Value row) {
    states_.Merge(row, Widened(recent_->Read(row)));
    recent_->Write(row, narrow_.Identity());
  });
}

// It follows all the rows' runs, since a vector's load waits long for several stores just before.
void Accumulator::EndStep(Value trip, Value length) const {
  if (!recent_) return;
  if (!lanes_) return b_->If(trip % kRecentSteps == kRecentSteps - 1, [&] { Flush(); });
  b_->For(LoopKind::kSerial, rows_, [&](Value row) {
    const auto take = [&](Value start, Value end, int count) {
      b_->For(LoopKind::kSerial, start, end, b_->Int(count * kLanes), [&](Value first) {
        b_->For(LoopKind::kOverlapped, b_->Int(kLanes), [&](Value lane) {
          const auto get = [&](int64_t n) {
            const Value i = first + lane + n * kLanes;
            const State state = recent_->Read(row * b_->Index(s_->pitch) + i);
            return count == kLargeTree ? state
                                       : fused::Either(i < length, state, narrow_.Identity());
          };
          lanes_->Merge(row * kLanes + lane, Tree(narrow_, count, get));
        });
      });
    };
    const Value whole = length / (kLargeTree * kLanes) * (kLargeTree * kLanes);
    take(b_->Int(0), whole, kLargeTree);
    take(whole, length, kSmallTree);
  });
}

void Accumulator::EndRows() const {
  if (!lanes_) return Flush();
  const fused::Folding& folding = states_.folding();
  const States fewer(*b_, folding, states_.count() * kRadix, std::nullopt);
  b_->For(LoopKind::kSerial, rows_, [&](Value row) {
    b_->For(LoopKind::kOverlapped, b_->Int(kRadix), [&](Value lane) {
      const auto get = [&](int64_t n) { return lanes_->Read(row * kLanes + lane + n * kRadix); };
      fewer.Write(row * kRadix + lane, Tree(folding, kRadix, get));
    });
  });
  // These vectors lie across the rows, so that short rows share the cost.
  b_->For(LoopKind::kOverlapped, rows_, [&](Value row) {
    const auto get = [&](int64_t n) { return fewer.Read(row * kRadix + n); };
    states_.Write(row, Tree(folding, kRadix, get));
  });
}

void Accumulator::Scan(Value row, ir::Array elements, Value length) const {
  const bool backward = s_->by_row && narrow_.fold().form == fused::Folded::Form::kSuffix;
  b_->For(s_->by_row ? LoopKind::kSerial : LoopKind::kOverlapped, length, [&](Value trip) {
    const Value i = backward ? length - 1 - trip : trip;
    const Value element = b_->Read(elements[i]);
    states_.Merge(s_->by_row ? row : i, states_.folding().Of(element, element));
    b_->Write(elements[i], Result(s_->by_row ? row : i));
  });
}

Value Accumulator::Result(Value row) const {
  return states_.folding().Results(states_.Read(row))[0];
}

}  // namespace kcd::host
