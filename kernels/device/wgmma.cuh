// Hopper's asynchronous matrix products. The four warps of a warpgroup multiply 64 x 16 by 16 x N,
// and each accumulates 16 rows of the result (fragment.cuh).

#pragma once

#include "kernels/device/fragment.cuh"
#include "kernels/device/shared_tile.cuh"

namespace kcd {

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;

// For the terms 16 * step and on, and `further` along the other dimension, which is a multiple of
// 64. The operand starts at a multiple of 16. If that is inside a panel, it must end there too.
template <class Tile, bool kTransposed>
unsigned long long Descriptor(const SharedOperand<Tile, kTransposed>& operand, int step,
                              int further = 0) {
  constexpr unsigned long long kEightRowStrideAndSwizzle = 1024 / 16 | 1U << 30;
  constexpr unsigned kPanelStride = Tile::kPanelBytes / 16 << 16;
  const auto across = [](unsigned first) {
    return kTransposed
               ? first / kPanelColumns * (Tile::kPanelBytes / 16) + first % kPanelColumns / 8
               : first * 8;
  };
  const unsigned along =
      kTransposed ? step * 16 * 128 : step / 4 * Tile::kPanelBytes + step % 4 * 32;
  const unsigned start = operand.tile.Panel(0) / 16 + across(operand.first);
  return kEightRowStrideAndSwizzle << 32 | (start + (kPanelStride + along / 16 + across(further)));
}

// An asm statement must spell out each register. The accumulator's come first, then these inputs:
// B's descriptor, whether to add, whether B is transposed, and A. That is four registers, or a
// descriptor and whether it is transposed.
// clang-format off
#define KCD_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define KCD_D16(i) KCD_D8(i), KCD_D8(i + 8)
#define KCD_D32(i) KCD_D16(i), KCD_D16(i + 16)
#define KCD_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define KCD_NAMES_32 KCD_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define KCD_NAMES_48 KCD_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define KCD_NAMES_64 KCD_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define KCD_NAMES_80 KCD_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define KCD_NAMES_96 KCD_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define KCD_NAMES_112 KCD_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define KCD_NAMES_128 KCD_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define KCD_NAMES_256 KCD_NAMES_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define KCD_WGMMA_OF(depth, type, n, add, operands, ...)                               \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add ", 0;\n"                    \
               "wgmma.mma_async.sync.aligned.m64n" #n depth ".f32." type "." type      \
               " {" KCD_NAMES_##n "}, " operands "; }" : __VA_ARGS__)
#define KCD_WGMMA(n, add, operands, transposed, ...)                                           \
  if constexpr (sizeof(T) == 1) KCD_WGMMA_OF("k32", "e4m3", n, add, operands, __VA_ARGS__);    \
  else if constexpr (kIsHalf<T>)                                                               \
    KCD_WGMMA_OF("k16", "f16", n, add, operands transposed, __VA_ARGS__);                      \
  else KCD_WGMMA_OF("k16", "bf16", n, add, operands transposed, __VA_ARGS__)
// The arguments after `n` are the numbers of the seven inputs, and then the accumulator.
#define KCD_WIDTH(n, B, ADD, TB, A0, A1, A2, A3, ...)                                          \
  if constexpr (kN == n && kInRegisters) {                                                     \
    KCD_WGMMA(n, ADD, "{%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B ", add, 1, 1", ", %" #TB,  \
              __VA_ARGS__ : "l"(b), "r"(add), "n"(kTransposeB),                                \
                            "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                       \
  } else if constexpr (kN == n) {                                                              \
    KCD_WGMMA(n, ADD, "%" #A0 ", %" #B ", add, 1, 1", ", %" #A1 ", %" #TB,                     \
              __VA_ARGS__ : "l"(b), "r"(add), "n"(kTransposeB), "l"(a), "n"(kTransposeA));     \
  }

template <class T, int kN, bool kInRegisters, int kTransposeA, int kTransposeB, class A>
void Wgmma(float* d, A a, unsigned long long b, int add) {
  KCD_WIDTH(16, 8, 9, 10, 11, 12, 13, 14, KCD_D8(0))
  KCD_WIDTH(32, 16, 17, 18, 19, 20, 21, 22, KCD_D16(0))
  KCD_WIDTH(48, 24, 25, 26, 27, 28, 29, 30, KCD_D16(0), KCD_D8(16))
  KCD_WIDTH(64, 32, 33, 34, 35, 36, 37, 38, KCD_D32(0))
  KCD_WIDTH(80, 40, 41, 42, 43, 44, 45, 46, KCD_D32(0), KCD_D8(32))
  KCD_WIDTH(96, 48, 49, 50, 51, 52, 53, 54, KCD_D32(0), KCD_D16(32))
  KCD_WIDTH(112, 56, 57, 58, 59, 60, 61, 62, KCD_D32(0), KCD_D16(32), KCD_D8(48))
  KCD_WIDTH(128, 64, 65, 66, 67, 68, 69, 70, KCD_D32(0), KCD_D32(32))
  KCD_WIDTH(256, 128, 129, 130, 131, 132, 133, 134, KCD_D32(0), KCD_D32(32), KCD_D32(64), KCD_D32(96))
}
// clang-format on

// Keeps the compiler from moving accesses to these registers across this point.
template <int kCount>
void Pin(float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 32 * 32; i += 32) asm volatile("" : KCD_D32(i)::"memory");
#pragma unroll
  for (int i = kCount / 32 * 32; i < kCount; i += 8) asm volatile("" : KCD_D8(i)::"memory");
}

// One step of a product, for the accumulator's columns from kFirst up to kEnd.
template <class T, int kWidest, int kFirst, int kEnd, class A, class B>
void StartStep(float* d, const A& a, const B& b, int step, bool add) {
  constexpr int kN = kEnd - kFirst < kWidest ? kEnd - kFirst : kWidest;
  if constexpr (InSharedMemory<A>) {
    Wgmma<T, kN, false, A::kTransposed, B::kTransposed>(d + kFirst / 2, Descriptor(a, step),
                                                        Descriptor(b, step, kFirst), add);
  } else {
    Wgmma<T, kN, true, 0, B::kTransposed>(d + kFirst / 2, a + 4 * step, Descriptor(b, step, kFirst),
                                          add);
  }
  if constexpr (kFirst + kN < kEnd) StartStep<T, kWidest, kFirst + kN, kEnd>(d, a, b, step, add);
}

// Starts d = a b, or d += a b, summing over 16 * kSteps terms. `d` has any multiple of 16 columns,
// and `a` is a SharedOperand or packed registers. Until FinishProducts, nothing else may touch `d`,
// or write `a` or `b`. One instruction takes up to kWidest columns, which may also be all of 256.
//
// For float8, a tile's elements are pairs, so there are twice the terms. Neither tile may be
// transposed, and the sums keep only about 14 bits.
template <class T, int kSteps, int kWidest = 128, int kCount, class A, class B>
void StartProduct(float (&d)[kCount], const A& a, const B& b, bool add) {
  Pin(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    StartStep<T, kWidest, 0, 2 * kCount>(d, a, b, step, add || step > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the kPending newest products.
template <int kPending>
void FinishProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The same, where that finishes the one that writes `d`.
template <int kPending, int kCount>
void FinishProducts(float (&d)[kCount]) {
  FinishProducts<kPending>();
  Pin(d);
}

}  // namespace kcd
