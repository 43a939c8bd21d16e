#include "kernels/gpu/team.h"

#include <algorithm>

namespace kcd::gpu {
namespace {

using fused::State;
using fused::States;
using ir::Intrinsic;

// For each thread.
constexpr int kScratchBytes = 32;

}  // namespace

Team::Team(ir::Builder& builder, int size, int stride)
    : b_(builder), size_(size), stride_(stride), threads_(builder.kernel().threads) {}

Value Team::Member() const { return b_.Thread() / stride_ % size_; }

Value Team::Number() const { return stride_ == 1 ? b_.Thread() / size_ : b_.Thread() % stride_; }

ir::Array Team::Scratch(DType dtype, int byte_offset) {
  if (!scratch_) scratch_ = b_.ReserveShared(threads_ * kScratchBytes);
  return b_.SharedAt(dtype, *scratch_ + byte_offset * threads_);
}

State Team::JoinLanes(ir::Builder& builder, const fused::Folding& folding, State state, int stride,
                      int span) {
  for (int mask = stride; mask < span; mask *= 2) {
    State other;
    for (const Value scalar : state) {
      other.push_back(builder.Shuffle(Intrinsic::kShuffleXor, scalar, builder.Int(mask)));
    }
    // Both lanes must get the same bits, so the lower one's state comes first in both.
    const Value is_lower = (builder.Thread() & mask) == 0;
    for (size_t i = 0; i < state.size() && !folding.Commutes(); ++i) {
      other[i] =
          Select(is_lower, other[i], std::exchange(state[i], Select(is_lower, state[i], other[i])));
    }
    state = folding.Merge(state, other);
  }
  return state;
}

void Team::Join(std::span<const States> all, Value trip) {
  if (size_ == 1 || all.empty()) return;
  const int span = size_ * stride_;
  for (const States& states : all) {
    if (stride_ >= kWarp) break;
    b_.Unrolled(states.count(), [&](Value at) {
      states.Write(
          at, JoinLanes(b_, states.folding(), states.Read(at), stride_, std::min(span, kWarp)));
    });
  }
  if (span <= kWarp) return;
  if (stride_ == 1 && all[0].count() == 1) return JoinWarpsOfRow(all, trip);
  for (const States& states : all) JoinWarpsOfColumns(states);
}

// Trips take turns at two halves of the memory, so one barrier is enough.
void Team::JoinWarpsOfRow(std::span<const States> all, Value trip) {
  const int warps = threads_ / kWarp;
  const int of_team = size_ / kWarp;
  const Value half = trip.As(DType::kInt32) % 2 * warps;
  const Value lane = b_.Thread() % kWarp;
  std::vector<ir::Array> memories;
  b_.If(lane == 0, [&] {
    for (const States& states : all) {
      for (const Value scalar : states.Read(b_.Int(0))) {
        memories.push_back(b_.Shared(scalar.dtype(), 2 * warps));
        b_.Write(memories.back()[half + b_.Thread() / kWarp], scalar);
      }
    }
  });
  b_.Call(Intrinsic::kBarrier);
  auto memory = memories.begin();
  for (const States& states : all) {
    State state = states.folding().Identity();
    for (Value& scalar : state)
      scalar = b_.Read((*memory++)[half + Number() * of_team + lane % of_team]);
    states.Write(b_.Int(0), JoinLanes(b_, states.folding(), state, 1, of_team));
  }
}

void Team::JoinWarpsOfColumns(const States& states) {
  const State identity = states.folding().Identity();
  int bytes = 0;
  for (const Value scalar : identity) bytes += SizeOf(scalar.dtype());
  int at_once = std::min(kScratchBytes / bytes, states.count());
  while (states.count() % at_once != 0) --at_once;
  std::vector<ir::Array> memories;
  for (bytes = 0; const Value scalar : identity) {
    memories.push_back(Scratch(scalar.dtype(), bytes));
    bytes += at_once * SizeOf(scalar.dtype());
  }
  const int apart = std::max(stride_, kWarp);
  b_.Unrolled(states.count() / at_once, [&](Value batch) {
    b_.Unrolled(at_once, [&](Value i) {
      const State state = states.Read(batch * at_once + i);
      for (size_t n = 0; n < state.size(); ++n) {
        b_.Write(memories[n][i * threads_ + b_.Thread()], state[n]);
      }
    });
    b_.Call(Intrinsic::kBarrier);
    b_.Unrolled(at_once, [&](Value i) {
      states.Write(batch * at_once + i, identity);
      b_.Unrolled(threads_ / apart, [&](Value warp) {
        State other;
        for (const ir::Array& memory : memories) {
          other.push_back(b_.Read(memory.At(b_.Thread() % apart, i * threads_ + warp * apart)));
        }
        states.Merge(batch * at_once + i, other);
      });
    });
    b_.Call(Intrinsic::kBarrier);
  });
}

void Team::Scan(ir::Array totals, ir::Array wholes, DType dtype, int count, bool from_end) {
  const Value zero = b_.Int(0, dtype);
  const Value lane = b_.Thread() % kWarp;
  // The members that a warp has, and the thread's place among them in the scan's direction.
  const int in_warp = std::clamp(kWarp / stride_, 1, size_);
  const Value place = from_end ? b_.Int(in_warp - 1) - Member() % in_warp : Member() % in_warp;
  const auto from_before = [&](Value value, Value distance) {
    const Value other = lane + distance * (from_end ? stride_ : -stride_);
    return b_.Shuffle(Intrinsic::kShuffle, value, other % kWarp);
  };
  b_.Unrolled(count, [&](Value i) {
    Value sum = b_.Read(totals[i]);
    for (int distance = 1; distance < in_warp; distance *= 2) {
      sum = Select(place < distance, sum, from_before(sum, b_.Int(distance)) + sum);
    }
    b_.Write(totals[i],
             in_warp == 1 ? zero : Select(place == 0, zero, from_before(sum, b_.Int(1))));
    b_.Write(wholes[i], in_warp == 1 ? sum : from_before(sum, place - (in_warp - 1)));
  });
  const int warps = size_ / in_warp;
  if (warps == 1) return;

  const int apart = in_warp * stride_;
  const Value own = Member() / in_warp;
  const ir::Array memory = Scratch(dtype, 0);
  const int at_once = kScratchBytes / SizeOf(dtype);
  for (int first = 0; first < count; first += at_once) {
    const int batch = std::min(at_once, count - first);
    b_.Unrolled(batch, [&](Value i) {
      b_.Write(memory[i * threads_ + b_.Thread()], b_.Read(wholes[i + first]));
    });
    b_.Call(Intrinsic::kBarrier);
    b_.Unrolled(batch, [&](Value i) {
      const ir::Array before = b_.Private(dtype, 1, /*zeroed=*/true);
      b_.Write(wholes[i + first], zero);
      b_.Unrolled(warps, [&](Value step) {
        const Value warp = from_end ? b_.Int(warps - 1) - step : step;
        const Value so_far = b_.Read(wholes[i + first]);
        b_.Write(before.First(), Select(warp == own, so_far, b_.Read(before.First())));
        const Value other =
            b_.Read(memory.At(b_.Thread() - own * apart, i * threads_ + warp * apart));
        b_.Write(wholes[i + first], so_far + other);
      });
      b_.Write(totals[i + first], b_.Read(before.First()) + b_.Read(totals[i + first]));
    });
    b_.Call(Intrinsic::kBarrier);
  }
}

Cluster::Cluster(ir::Builder& builder, std::span<const DType> scalars)
    : b_(builder), blocks_(builder.kernel().cluster), mailbox_(b_.Shared(DType::kInt64, 1)) {
  int bytes = 0;
  for (const DType dtype : scalars) {
    letters_.push_back(b_.Shared(dtype, blocks_));
    bytes += blocks_ * SizeOf(dtype);
  }
  b_.If(b_.Thread() == 0,
        [&] { b_.Call(Intrinsic::kOpenMailbox, {mailbox_.First()}, {b_.Int(bytes)}); });
}

void Cluster::Join(std::span<const States> all) const {
  auto letter = letters_.begin();
  b_.If(b_.Thread() < blocks_, [&] {
    for (const States& states : all) {
      for (const Value scalar : states.Read(b_.Int(0))) {
        b_.Call(Intrinsic::kSend, {(*letter++)[b_.Part()], mailbox_.First()},
                {scalar, b_.Thread()});
      }
    }
  });
  b_.Call(Intrinsic::kAwaitLetters, {mailbox_.First()});
  letter = letters_.begin();
  for (const States& states : all) {
    State state = states.folding().Identity();
    for (Value& scalar : state) scalar = b_.Read((*letter++)[b_.Thread() % blocks_]);
    states.Write(b_.Int(0), Team::JoinLanes(b_, states.folding(), state, 1, blocks_));
  }
}

}  // namespace kcd::gpu
