// In place of pointwise.cuh for the commonest kernel, in which each thread takes one vector of each
// operand. It does the same with far fewer templates, each of which costs compile time.

#pragma once

#include "kernels/device/scalar_basic.cuh"
#include "kernels/device/vector.cuh"

namespace kcd::pointwise {

template <class Index, int kRunWidth, int kThreads>
struct ContiguousWalk {
  enum : int { kWidth = kRunWidth, kSlots = 1 };

  Index start;
  int length[kSlots];

  template <class Params>
  KCD_INLINE explicit ContiguousWalk(const Params& params)
      : start((Index{blockIdx.x} * kThreads + threadIdx.x) * kWidth) {
    const Index rest = params.sizes[0] - start;
    length[0] = start >= params.sizes[0] ? 0 : rest < kWidth ? rest : kWidth;
  }
};

template <class T, int kWidth>
union Vector {
  uint32 words[4];
  T elements[kWidth];
};

// An element that does not exist reads as 0.
template <class Walk, class T>
class VectorInput {
 public:
  KCD_INLINE VectorInput(const Walk& walk, const T* data) : run_{} {
    vector::LoadWhole(run_.words, data + walk.start, walk.length[0] * sizeof(T));
  }

  // Only once every input is made. The compiler may move an input's first use to just after this,
  // where it would hold up any later load.
  KCD_INLINE void LoadRaggedEnd(const Walk& walk, const T* data) {
    vector::LoadPart<sizeof(T)>(run_.words, data + walk.start, walk.length[0] * sizeof(T));
  }

  KCD_INLINE T operator()(int /*slot*/, int lane) const {
    if constexpr (sizeof(T) < 4) {
      const int byte = lane * sizeof(T);
      return op::FromBits<T>(run_.words[byte / 4] >> (byte % 4 * 8));
    } else {
      return run_.elements[lane];
    }
  }

 private:
  Vector<T, Walk::kWidth> run_;
};

// `Value` is T, or float for a narrow float, which is rounded as it is stored.
template <class Walk, class T, class Value>
struct VectorOutput {
  union {
    Value values[Walk::kSlots][Walk::kWidth];
    Vector<T, Walk::kWidth> run;
  };

  KCD_INLINE void Store(const Walk& walk, T* data) {
    if constexpr (!op::Same<T, Value>) run = Rounded();
    vector::StoreWhole(run.words, data + walk.start, walk.length[0] * sizeof(T));
    vector::StorePart<sizeof(T)>(run.words, data + walk.start, walk.length[0] * sizeof(T));
  }

  KCD_INLINE Vector<T, Walk::kWidth> Rounded() const {
    static_assert(op::NarrowFloat<T>);
    Vector<T, Walk::kWidth> rounded;
#pragma unroll
    for (int lane = 0; lane < Walk::kWidth; lane += sizeof(T)) {
      if constexpr (sizeof(T) == 2) {
        rounded.words[lane / 2] = op::NarrowPair<T>(values[0][lane], values[0][lane + 1]);
      } else {
        rounded.elements[lane] = op::Cast<T>(values[0][lane]);
      }
    }
    return rounded;
  }
};

}  // namespace kcd::pointwise
