// Hopper's asynchronous matrix products. The four warps of a warpgroup multiply 64 x 16 by 16 x N,
// and each accumulates 16 rows of the result (fragment.cuh).

#pragma once

#include "kernels/device/fragment.cuh"
#include "kernels/device/shared_tile.cuh"

namespace kcd {

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;

// For the terms 16 * step and on, and `further` along the other dimension. That and the operand's
// start are multiples of 64.
template <class Tile, bool kTransposed>
unsigned long long Descriptor(const SharedOperand<Tile, kTransposed>& operand, int step,
                              int further = 0) {
  constexpr unsigned long long kEightRowStrideAndSwizzle = 1024 / 16 | 1U << 30;
  constexpr unsigned kPanelStride = Tile::kPanelBytes / 16 << 16;
  constexpr unsigned kAcross = (kTransposed ? Tile::kPanelBytes / kPanelColumns : 128) / 16;
  const unsigned along =
      kTransposed ? step * 16 * 128 : step / 4 * Tile::kPanelBytes + step % 4 * 32;
  const unsigned start = operand.tile.Panel(0) / 16 + operand.first * kAcross;
  return kEightRowStrideAndSwizzle << 32 |
         (start + (kPanelStride + along / 16 + further * kAcross));
}

// An asm statement must spell out each register. The accumulator's come first, then these inputs:
// A (one descriptor, or four registers), B's descriptor, whether to add, and the transpositions.
// clang-format off
#define KCD_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define KCD_D32(i) KCD_D8(i), KCD_D8(i + 8), KCD_D8(i + 16), KCD_D8(i + 24)
#define KCD_FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define KCD_FIRST_32 KCD_FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define KCD_FIRST_64 KCD_FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46," \
                     "%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define KCD_WGMMA_OF(depth, type, n, add, operands, ...)                              \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " add ", 0;\n"                     \
               "wgmma.mma_async.sync.aligned.m64n" n depth ".f32." type "." type " "  \
               operands "; }" : __VA_ARGS__)
#define KCD_WGMMA(n, add, operands, transposed, ...)                                           \
  if constexpr (sizeof(T) == 1) KCD_WGMMA_OF("k32", "e4m3", n, add, operands, __VA_ARGS__);    \
  else if constexpr (kIsHalf<T>)                                                               \
    KCD_WGMMA_OF("k16", "f16", n, add, operands transposed, __VA_ARGS__);                      \
  else KCD_WGMMA_OF("k16", "bf16", n, add, operands transposed, __VA_ARGS__)

template <class T, int kN, int kTransposeA, int kTransposeB>
void Wgmma(float* d, unsigned long long a, unsigned long long b, int add) {
  if constexpr (kN == 32) {
    KCD_WGMMA("32", "%18", "{" KCD_FIRST_16 "}, %16, %17, add, 1, 1", ", %19, %20",
              KCD_D8(0), KCD_D8(8) : "l"(a), "l"(b), "r"(add), "n"(kTransposeA), "n"(kTransposeB));
  } else if constexpr (kN == 64) {
    KCD_WGMMA("64", "%34", "{" KCD_FIRST_32 "}, %32, %33, add, 1, 1", ", %35, %36",
              KCD_D32(0) : "l"(a), "l"(b), "r"(add), "n"(kTransposeA), "n"(kTransposeB));
  } else {
    KCD_WGMMA("128", "%66", "{" KCD_FIRST_64 "}, %64, %65, add, 1, 1", ", %67, %68",
              KCD_D32(0), KCD_D32(32)
              : "l"(a), "l"(b), "r"(add), "n"(kTransposeA), "n"(kTransposeB));
  }
}

template <class T, int kN, int kTransposeB>
void Wgmma(float* d, const unsigned* a, unsigned long long b, int add) {
  static_assert(kN >= 64);
  if constexpr (kN == 64) {
    KCD_WGMMA("64", "%37", "{" KCD_FIRST_32 "}, {%32,%33,%34,%35}, %36, add, 1, 1", ", %38",
              KCD_D32(0)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(kTransposeB));
  } else {
    KCD_WGMMA("128", "%69", "{" KCD_FIRST_64 "}, {%64,%65,%66,%67}, %68, add, 1, 1", ", %70",
              KCD_D32(0), KCD_D32(32)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(kTransposeB));
  }
}
// clang-format on

// Keeps the compiler from moving accesses to these registers across this point.
template <int kCount>
void Pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 32) {
    float* d = registers + i;
    if constexpr (kCount == 16) {
      asm volatile("" : KCD_D8(0), KCD_D8(8)::"memory");
    } else {
      asm volatile("" : KCD_D32(0)::"memory");
    }
  }
}

// Starts d = a b, or d += a b, summing over 16 * kSteps terms. `a` is a SharedOperand or packed
// registers. Until FinishProducts, nothing else may touch `d`, or write `a` or `b`.
//
// For float8, a tile's elements are pairs, so there are twice the terms. Neither tile may be
// transposed, and the sums keep only about 14 bits.
template <class T, int kSteps, int kCount, class A, class B>
void StartProduct(float (&d)[kCount], const A& a, const B& b, bool add) {
  constexpr int kN = kCount % 64 == 0 ? 128 : kCount % 32 == 0 ? 64 : 32;
  Pin(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int n = 0; n < 2 * kCount; n += kN) {
      if constexpr (InSharedMemory<A>) {
        Wgmma<T, kN, A::kTransposed, B::kTransposed>(d + n / 2, Descriptor(a, step),
                                                     Descriptor(b, step, n), add || step > 0);
      } else {
        Wgmma<T, kN, B::kTransposed>(d + n / 2, a + 4 * step, Descriptor(b, step, n),
                                     add || step > 0);
      }
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the kPending newest products, and so for the one that writes `d`.
template <int kPending, int kCount>
void FinishProducts(float (&d)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  Pin(d);
}

}  // namespace kcd
