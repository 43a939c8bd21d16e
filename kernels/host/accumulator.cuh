// How a host kernel folds its rows. The order depends on the sizes alone, so results have the same
// bits with any number of threads.

#pragma once

#include "kernels/device/fold.cuh"
#include "kernels/host/walk.cuh"

namespace kcd::host {

// A thread may add millions of floats in a row, whose rounding errors would add up.
template <class Fold>
struct Widened {
  using Type = Fold;
};
template <>
struct Widened<fold::Sum<float>> {
  using Type = fold::Sum<double>;
};

// Folds the runs of one row. Each of its lanes takes every kLanes-th value, for some runs on end.
template <class Fold, class Value>
class Lanes {
 public:
  using Wide = typename Widened<Fold>::Type;

  KCD_INLINE Lanes() { Clear(); }

  KCD_INLINE void Add(const Value* values, const void* /*positions*/, int length, bool last,
                      typename Wide::State& total) {
    const Value* const end = values + length;
    // The lanes stay in memory, so each trip there should take several values.
    for (; end - values >= 8 * kLanes; values += 8 * kLanes) Take<8>(values);
    for (; end - values >= kLanes; values += kLanes) Take<1>(values);
    for (; values != end; ++values) total = Wide::Merge(total, *values);
    if (++runs_ % kRunsOnEnd != 0 && !last) return;
    Halve<kLanes / 2>();
    total = Wide::Merge(total, lanes_[0]);
    Clear();
  }

 private:
  // Two or more vectors, so that one's latency hides the other's.
  static constexpr int kLanes = 32;
  static constexpr int kRunsOnEnd = 8;

  KCD_INLINE void Clear() {
    for (Value& lane : lanes_) lane = Fold::Identity();
  }

  template <int kCount>
  static KCD_INLINE Value Tree(const Value* values) {
    if constexpr (kCount == 1) {
      return *values;
    } else {
      return Fold::Merge(Tree<kCount / 2>(values), Tree<kCount / 2>(values + kCount / 2 * kLanes));
    }
  }

  template <int kCount>
  KCD_INLINE void Take(const Value* values) {
    KCD_VECTORISE
    for (int i = 0; i < kLanes; ++i) lanes_[i] = Fold::Merge(lanes_[i], Tree<kCount>(values + i));
  }

  template <int kHalf>
  KCD_INLINE void Halve() {
#pragma GCC unroll 1
    for (int i = 0; i < kHalf; ++i) lanes_[i] = Fold::Merge(lanes_[i], lanes_[i + kHalf]);
    if constexpr (kHalf > 1) Halve<kHalf / 2>();
  }

  alignas(64) Value lanes_[kLanes];
  uint32 runs_ = 0;
};

// A float's product has a state that is more than a value.
template <op::Real Value>
class Lanes<fold::Prod<Value>, Value> {
 public:
  using Fold = fold::Prod<Value>;

  KCD_INLINE void Add(const Value* values, const void* /*positions*/, int length, bool /*last*/,
                      typename Fold::State& total) {
    const Value* const end = values + length;
    if (length >= 2 * kLanes) {
      typename Fold::State lanes[kLanes];
      for (auto& lane : lanes) lane = Fold::Identity();
      for (; end - values >= kLanes; values += kLanes) {
        KCD_VECTORISE
        for (int i = 0; i < kLanes; ++i) lanes[i] = Fold::Add(lanes[i], values[i], 0);
      }
      for (const auto& lane : lanes) total = Fold::Merge(total, lane);
    }
    for (; values != end; ++values) total = Fold::Add(total, *values, 0);
  }

 private:
  static constexpr int kLanes = 16;
};

// Finds a run's best value first, and looks for its place only if it may be the row's best.
template <class Value, class Position, bool kGreatest>
class Lanes<fold::Arg<Value, Position, kGreatest>, Value> {
 public:
  using Fold = fold::Arg<Value, Position, kGreatest>;

  KCD_INLINE void Add(const Value* values, const Position* positions, int length, bool /*last*/,
                      typename Fold::State& total) {
    Value best = Fold::Identity().value;
    if constexpr (kGreatest) {
      Lanes<fold::Max<Value>, Value>().Add(values, nullptr, length, true, best);
    } else {
      Lanes<fold::Min<Value>, Value>().Add(values, nullptr, length, true, best);
    }
    if (kGreatest ? best < total.value : best > total.value) return;
    Position first = fold::Greatest<Position>();
    for (int i = 0; i < length; ++i) {
      const Position position = positions[i];
      const bool is_best = (values[i] == best) | (values[i] != values[i]);
      first = op::Min(first, is_best ? position : fold::Greatest<Position>());
    }
    total = Fold::Add(total, best, first);
  }
};

// One fold's state for each of a task's rows. It takes each element of a step by Add, and then
// EndStep.
template <class Shape, class Fold, class Value, class Position>
class Accumulator {
 public:
  KCD_INLINE explicit Accumulator(int rows) : rows_(rows) {
    for (int i = 0; i < rows; ++i) states_[i] = Wide::Identity();
  }

  KCD_INLINE void Add(int i, Value value, Position position) {
    if constexpr (Shape::kByRow) {
      values_[i] = value;
      if constexpr (kPlaced) positions_[i] = position;
    } else {
      states_[i] = Wide::Add(states_[i], value, position);
    }
  }

  KCD_INLINE void EndStep(int length, bool last) {
    if constexpr (Shape::kByRow) lanes_.Add(values_, positions_, length, last, states_[0]);
  }

  KCD_INLINE auto Result(int row) const {
    return static_cast<decltype(Fold::Result({}))>(Wide::Result(states_[row]));
  }

  // Where rows are split, one launch saves each part's states, and the later ones join them.
  template <class Task>
  KCD_INLINE void Save(const Task& task, void* parts) const {
    State* const own = PartOf(task, parts, task.part);
    for (int i = 0; i < rows_; ++i) own[i] = states_[i];
  }
  template <class Task>
  KCD_INLINE void Join(const Task& task, void* parts) {
    for (int64 part = 0; part < task.params.parts; ++part) {
      const State* const other = PartOf(task, parts, part);
      KCD_VECTORISE
      for (int i = 0; i < rows_; ++i) states_[i] = Wide::Merge(states_[i], other[i]);
    }
  }

 private:
  using Wide = typename Widened<Fold>::Type;
  using State = typename Wide::State;
  static constexpr int kRows = Shape::kByRow ? 1 : +Shape::kRun;
  static constexpr int kHeld = Shape::kByRow ? +Shape::kRun : 1;
  static constexpr bool kPlaced = requires(State state) { state.position; };

  template <class Task>
  static KCD_INLINE State* PartOf(const Task& task, void* parts, int64 part) {
    return static_cast<State*>(parts) + (task.group * task.params.parts + part) * kRows;
  }

  Lanes<Fold, Value> lanes_;
  const int rows_;
  alignas(64) State states_[kRows];
  alignas(64) Value values_[kHeld];
  alignas(64) Position positions_[kPlaced ? kHeld : 1];
};

}  // namespace kcd::host
