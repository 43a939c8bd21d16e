// How a pointwise kernel's threads read and write their runs. Generated code declares a walk, its
// inputs and its outputs, computes each element, and then stores.
//
// A thread loads everything before it stores anything, so an output may be one of the inputs.

#pragma once

#include "kernels/device/scalar_basic.cuh"
#include "kernels/pointwise/walk.cuh"

namespace kcd::pointwise {

// How the elements of a run lie in an operand.
enum Access {
  kVector,     // Side by side, and aligned to the run's size.
  kUnaligned,  // Side by side. L1 joins the small loads of neighbouring threads.
  kBroadcast,  // All in one place.
  kStrided,
};

// A run as whole registers, which the first use takes apart. Were they taken apart as they are
// loaded, each load would wait for the one before.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Packed {
  enum : int { kBytes = sizeof(T) * kWidth };
  using Word = typename op::UnsignedOf < sizeof(T) == 8 ? 8 : kBytes<4 ? kBytes : 4>::Type;
  enum : int { kPerWord = sizeof(Word) / sizeof(T) };

  Word words[kWidth / kPerWord];

  KCD_INLINE op::Bits<T> Get(int lane) const {
    return words[lane / kPerWord] >> (lane % kPerWord * 8 * sizeof(T));
  }
  // The lane must be 0 so far.
  KCD_INLINE void Set(int lane, op::Bits<T> bits) {
    words[lane / kPerWord] |= Word{bits} << (lane % kPerWord * 8 * sizeof(T));
  }
};

// With kLastUse, the caches are told to evict the run before anything else.
template <bool kLastUse, class Run>
KCD_INLINE Run LoadRun(const Run* address) {
#ifdef __CUDACC__
  if constexpr (kLastUse && sizeof(Run) == 16) {
    struct Words {
      uint32 x, y, z, w;
    } words;
    asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(address));
    return op::BitCast<Run>(words);
  }
#endif
  return *address;
}

// An element that does not exist reads as 0.
template <class Walk, class T, Access kAccess, int kDim = 0, bool kLastUse = false>
class Input {
 public:
  KCD_INLINE Input(const Walk& walk, const T* data, const typename Walk::Index* strides) {
#pragma unroll
    for (int slot = 0; slot < Walk::kSlots; ++slot) {
      const Bits* first = reinterpret_cast<const Bits*>(data) +
                          walk.template Offset<kAdjacent ? kDim : -1>(slot, strides);
      const int length = walk.length[slot];
      if constexpr (kAccess == kVector) {
        if (Walk::kWhole ? length != 0 : length == Walk::kWidth) [[likely]] {
          runs_[slot] = LoadRun<kLastUse>(reinterpret_cast<const Run*>(first));
        } else {
          runs_[slot] = {};
#pragma unroll
          for (int lane = 0; lane < Walk::kWidth - 1 && !Walk::kWhole; ++lane) {
            if (lane < length) runs_[slot].Set(lane, first[lane]);
          }
        }
      } else {
#pragma unroll
        for (int lane = 0; lane < (kAccess == kBroadcast ? 1 : Walk::kWidth); ++lane) {
          elements_[slot][lane] =
              lane < length ? first[kAdjacent ? lane : lane * strides[kDim]] : 0;
        }
      }
    }
  }

  KCD_INLINE T operator()(int slot, int lane) const {
    if constexpr (kAccess == kVector) return op::FromBits<T>(runs_[slot].Get(lane));
    return op::FromBits<T>(elements_[slot][kAccess == kBroadcast ? 0 : lane]);
  }

  KCD_INLINE Packed<T, Walk::kWidth> Pack(int slot) const {
    if constexpr (kAccess == kVector) return runs_[slot];
    Run run = {};
#pragma unroll
    for (int lane = 0; lane < Walk::kWidth; ++lane) {
      run.Set(lane, elements_[slot][kAccess == kBroadcast ? 0 : lane]);
    }
    return run;
  }

 private:
  using Bits = op::Bits<T>;
  using Run = Packed<T, Walk::kWidth>;
  enum : bool { kAdjacent = kAccess == kVector || kAccess == kUnaligned };

  // Only one of these is used.
  Run runs_[Walk::kSlots];
  Bits elements_[Walk::kSlots][Walk::kWidth];
};

// The padding puts the elements of a column in different banks.
template <class T>
using Tile = T[kTile][kTile + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];

// An input that is contiguous along dimension 1. It is loaded that way, and turned in shared
// memory. The block must synchronise before it is read.
template <class Walk, class T, Access kAccess>
class TransposedInput {
 public:
  using Crosswise = typename Walk::Crosswise;

  KCD_INLINE TransposedInput(const Crosswise& walk, const T* data,
                             const typename Walk::Index* strides, Tile<T>& tile)
      : tile_(tile) {
    const Input<Crosswise, T, kAccess, 1> input(walk, data, strides);
#pragma unroll
    for (int slot = 0; slot < Walk::kSlots; ++slot) {
#pragma unroll
      for (int lane = 0; lane < Walk::kWidth; ++lane) {
        tile[Walk::Across(slot)][Walk::Along() + lane] = input(slot, lane);
      }
    }
  }

  KCD_INLINE T operator()(int slot, int lane) const {
    return tile_[Walk::Along() + lane][Walk::Across(slot)];
  }

 private:
  const Tile<T>& tile_;
};

// index(d), as an operand whose stride is 1 in that dimension and 0 in the others.
template <class Walk>
KCD_INLINE typename Walk::Index Coordinate(const Walk& walk, const typename Walk::Index* strides,
                                           int slot, int lane) {
  return walk.template Offset<-1>(slot, strides) + lane * strides[0];
}

// `Value` is T, or float for a narrow float, which is rounded as it is stored.
template <class Walk, class T, class Value, Access kAccess>
struct Output {
  Value values[Walk::kSlots][Walk::kWidth];

  KCD_INLINE void Store(const Walk& walk, T* data, const typename Walk::Index* strides) const {
    using Run = Packed<T, Walk::kWidth>;
#pragma unroll
    for (int slot = 0; slot < Walk::kSlots; ++slot) {
      Run run = {};
#pragma unroll
      for (int lane = 0; lane < Walk::kWidth; ++lane) {
        const Value* value = &values[slot][lane];
        if constexpr (op::NarrowFloat<T> && sizeof(T) == 2 && Walk::kWidth > 1) {
          if (lane % 2 == 0) run.words[lane / 2] = op::NarrowPair<T>(value[0], value[1]);
        } else {
          run.Set(lane, op::BitCast<op::Bits<T>>(op::Cast<T>(*value)));
        }
      }
      op::Bits<T>* first = reinterpret_cast<op::Bits<T>*>(data) +
                           walk.template Offset<kAccess == kVector ? 0 : -1>(slot, strides);
      if (kAccess == kVector && walk.length[slot] == Walk::kWidth) [[likely]] {
        *reinterpret_cast<Run*>(first) = run;
      } else if constexpr (kAccess != kVector || !Walk::kWhole) {
#pragma unroll
        for (int lane = 0; lane < Walk::kWidth - (kAccess == kVector); ++lane) {
          if (lane < walk.length[slot]) {
            first[kAccess == kVector ? lane : lane * strides[0]] = run.Get(lane);
          }
        }
      }
    }
  }
};

}  // namespace kcd::pointwise
