// One warp's matrix products, on any GPU from sm_80 on, through mma.sync.

#pragma once

#include "kernels/device/fragment.cuh"
#include "kernels/device/shared_tile.cuh"

namespace kcd {

// An accumulator of kColumns columns, as the left operand of another product.
template <class T, int kColumns>
struct RegisterOperand {
  void Set(const float (&fragment)[kColumns / 2]) { PackFragment<T>(fragment, pairs); }
  void SetPair(int pair, float first, float second) { pairs[pair] = Pack<T>(first, second); }
  float operator[](int element) const { return Unpack<T>(pairs[element / 2], element % 2); }

  // Makes an element 0 otherwise.
  void KeepIf(int element, bool keep) {
    if (!keep) pairs[element / 2] &= element % 2 ? 0xffff : 0xffff0000;
  }

  template <class Tile>
  void Store(Tile& tile, int first_row) const {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const unsigned chunk = tile.Chunk(first_row + FragmentRow(i % 2), i / 2 * 8);
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(chunk + Lane() % 4 * 4), "r"(pairs[i])
                   : "memory");
    }
  }

  unsigned pairs[kColumns / 4];
};

template <int kColumns>
struct RegisterOperand<float, kColumns> {
  void Set(const float (&fragment)[kColumns / 2]) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) values[i] = fragment[i];
  }

  void SetPair(int pair, float first, float second) {
    values[2 * pair] = first;
    values[2 * pair + 1] = second;
  }

  float operator[](int element) const { return values[element]; }
  void KeepIf(int element, bool keep) { values[element] = keep ? values[element] : 0; }

  template <class Tile>
  void Store(Tile& tile, int first_row) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      tile.values[first_row + FragmentRow(i / 2 % 2)][FragmentColumn(i)] = values[i];
    }
  }

  float values[kColumns / 2];
};

namespace mma {

#define KCD_MMA(shape_and_types)                                                      \
  asm volatile("mma.sync.aligned." shape_and_types                                    \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Adds to 16 x 8 sums. A float stands for TF32.
template <class T>
void Step(float* d, const unsigned* a, const unsigned* b) {
  if constexpr (sizeof(T) == 4) {
    KCD_MMA("m16n8k8.row.col.f32.tf32.tf32");
  } else if constexpr (kIsHalf<T>) {
    KCD_MMA("m16n8k16.row.col.f32.f16.f16");
  } else {
    KCD_MMA("m16n8k16.row.col.f32.bf16.bf16");
  }
}

template <bool kLeft, class Operand>
void LoadFragment(const Operand& operand, int across, int term, unsigned* to) {
  constexpr bool kAcross = kLeft == Operand::kTransposed;
  across += operand.first;
  LoadMatrices<Operand::kTransposed>(Operand::kTransposed
                                         ? operand.tile.template Fragment<kAcross>(term, across)
                                         : operand.tile.template Fragment<kAcross>(across, term),
                                     to);
}

template <class Operand>
float At(const Operand& operand, int across, int term) {
  across += operand.first;
  return Operand::kTransposed ? operand.tile.values[term][across]
                              : operand.tile.values[across][term];
}

// Rounds `value` to TF32. Unless kTf32, `low` gets what that leaves out, to a unit in the last
// place of `value`. The tensor cores ignore its last 13 bits, so adding half of those rounds it.
template <bool kTf32>
void Split(float value, unsigned& high, unsigned& low) {
  if constexpr (kTf32) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high) : "f"(value));
  } else {
    asm("cvt.rna.satfinite.tf32.f32 %0, %1;" : "=r"(high) : "f"(value));
    low = __float_as_uint(value - __uint_as_float(high)) + 0x1000;
  }
}

template <class T, int kTerms, int kM, int kCount, class A, class B>
void AddNarrow(float (&d)[kM][kCount], const A& a, const B& b) {
#pragma unroll
  for (int term = 0; term < kTerms; term += 16) {
    unsigned left[kM][4];
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      if constexpr (InSharedMemory<A>) {
        LoadFragment<true>(a, 16 * m, term, left[m]);
      } else {
        for (int i = 0; i < 4; ++i) left[m][i] = a[m].pairs[term / 4 + i];
      }
    }
#pragma unroll
    for (int column = 0; column < 2 * kCount; column += 16) {
      unsigned right[4];
      LoadFragment<false>(b, column, term, right);
#pragma unroll
      for (int m = 0; m < kM; ++m) {
        Step<T>(d[m] + column / 2, left[m], right);
        Step<T>(d[m] + column / 2 + 4, left[m], right + 2);
      }
    }
  }
}

// The order of a sum's terms is free, so each lane takes the two that an accumulator would give it.
//
// Unless kTf32, three products of the numbers' halves give float32's accuracy. The tensor cores
// round toward zero, so they sum only 8 terms at a time. With kSwapped, the bits are those of the
// transposed product.
template <bool kTf32, bool kSwapped, int kTerms, int kCount, class A, class B>
void AddFloats(float (&d)[kCount], const A& a, const B& b) {
  constexpr int kUnroll = InSharedMemory<A> ? 2 : kTerms;
#pragma unroll kUnroll
  for (int first = 0; first < kTerms; first += 8) {
    const int term = first + Lane() % 4 * 2;
    unsigned left[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (InSharedMemory<A>) {
        Split<kTf32>(At(a, FragmentRow(i % 2), term + i / 2), left[0][i], left[1][i]);
      } else {
        Split<kTf32>(a[0].values[first / 2 + i % 2 * 2 + i / 2], left[0][i], left[1][i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      unsigned right[2][2];
      for (int j = 0; j < 2; ++j)
        Split<kTf32>(At(b, 2 * i + Lane() / 4, term + j), right[0][j], right[1][j]);
      if constexpr (kTf32) {
        Step<float>(d + i, left[0], right[0]);
      } else {
        float run[4] = {};
        Step<float>(run, left[!kSwapped], right[kSwapped]);
        Step<float>(run, left[kSwapped], right[!kSwapped]);
        Step<float>(run, left[0], right[0]);
        for (int j = 0; j < 4; ++j) d[i + j] += run[j];
      }
    }
  }
}

}  // namespace mma

// d += a b over kTerms terms, for kM fragments one below the other. `b` is a SharedOperand, and `a`
// is one too, or kM RegisterOperands. For floats kM is 1, and kTf32 chooses their precision.
template <class T, bool kTf32, int kTerms, bool kSwapped = false, int kM, int kCount, class A,
          class B>
void AddProduct(float (&d)[kM][kCount], const A& a, const B& b) {
  if constexpr (sizeof(T) == 2) {
    mma::AddNarrow<T, kTerms>(d, a, b);
  } else {
    mma::AddFloats<kTf32, kSwapped, kTerms>(d[0], a, b);
  }
}

}  // namespace kcd
