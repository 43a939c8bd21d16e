// Moves 16 aligned bytes between global memory and four registers, where only the first `bytes` of
// them may exist. Of the functions for a whole vector and for a part, at most one does anything.
//
// These are PTX since in C++ each piece would be a branch, and optimising those would take up to a
// fifth of a small kernel's compile. Their forms for the host let tests run such kernels there.

#pragma once

#include "kernels/device/scalar_types.cuh"

namespace kcd::vector {

enum : int { kBytes = 16 };

#ifdef __CUDACC__

// %0 to %3 are the words, %4 is the address, and %5 is `bytes`.
#define KCD_SCOPE(text) "{ .reg .pred p; .reg .b32 t, x, y; .reg .b64 at;\n" text "}"
#define KCD_LOAD(text)                                                          \
  asm volatile(KCD_SCOPE(text)                                                  \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) \
               : "l"(address), "r"(bytes))
#define KCD_STORE(text)                                                                     \
  asm volatile(KCD_SCOPE(text)::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), \
               "l"(address), "r"(bytes)                                                     \
               : "memory")

// A part is made of pieces of 8, 4, 2 and 1 bytes, one for each bit of `bytes`. They lie largest
// first, so each is aligned, and the bits above its own are its offset.
#define KCD_PART(pieces) "and.b32 t, %5, 15; setp.eq.u32 p, t, 0; @p bra done;\n" pieces "done:"
#define KCD_IF(size) "and.b32 t, %5, " #size "; setp.ne.u32 p, t, 0;\n"
#define KCD_AT(bits) "and.b32 t, %5, " #bits "; cvt.u64.u32 at, t; add.u64 at, at, %4;\n"

// Smallest first. Each piece pushes up those that are there.
#define KCD_LOAD_1 KCD_AT(14) KCD_IF(1) "@p ld.global.u8 %0, [at];\n"
#define KCD_LOAD_2 KCD_AT(12) KCD_IF(2) "@p ld.global.u16 t, [at]; @p prmt.b32 %0, t, %0, 0x5410;\n"
#define KCD_LOAD_4 KCD_AT(8) KCD_IF(4) "@p mov.b32 %1, %0; @p ld.global.b32 %0, [at];\n"
#define KCD_LOAD_8 \
  KCD_IF(8) "@p mov.b32 %2, %0; @p mov.b32 %3, %1; @p ld.global.v2.b32 {%0, %1}, [%4];\n"

// Largest first. What is left is in x and then y.
#define KCD_STORE_8 \
  KCD_IF(8) "@p st.global.v2.b32 [%4], {%0, %1}; selp.b32 x, %2, %0, p; selp.b32 y, %3, %1, p;\n"
#define KCD_STORE_4 KCD_AT(8) KCD_IF(4) "@p st.global.b32 [at], x; @p mov.b32 x, y;\n"
#define KCD_STORE_2 KCD_AT(12) KCD_IF(2) "@p st.global.b16 [at], x; @p shr.u32 x, x, 16;\n"
#define KCD_STORE_1 KCD_AT(14) KCD_IF(1) "@p st.global.b8 [at], x;\n"

KCD_INLINE void LoadWhole(uint32* words, const void* address, int bytes) {
  KCD_LOAD("setp.eq.u32 p, %5, 16; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];");
}

KCD_INLINE void StoreWhole(const uint32* words, void* address, int bytes) {
  KCD_STORE("setp.eq.u32 p, %5, 16; @p st.global.v4.b32 [%4], {%0, %1, %2, %3};");
}

// `bytes` is a multiple of kUnit. If there is a part to load, the words must be 0.
template <int kUnit>
KCD_INLINE void LoadPart(uint32* words, const void* address, int bytes) {
  if constexpr (kUnit == 1) KCD_LOAD(KCD_PART(KCD_LOAD_1 KCD_LOAD_2 KCD_LOAD_4 KCD_LOAD_8));
  if constexpr (kUnit == 2) KCD_LOAD(KCD_PART(KCD_LOAD_2 KCD_LOAD_4 KCD_LOAD_8));
  if constexpr (kUnit >= 4) KCD_LOAD(KCD_PART(KCD_LOAD_4 KCD_LOAD_8));
}

template <int kUnit>
KCD_INLINE void StorePart(const uint32* words, void* address, int bytes) {
  if constexpr (kUnit == 1) KCD_STORE(KCD_PART(KCD_STORE_8 KCD_STORE_4 KCD_STORE_2 KCD_STORE_1));
  if constexpr (kUnit == 2) KCD_STORE(KCD_PART(KCD_STORE_8 KCD_STORE_4 KCD_STORE_2));
  if constexpr (kUnit >= 4) KCD_STORE(KCD_PART(KCD_STORE_8 KCD_STORE_4));
}

#else

struct alignas(kBytes) Whole {
  uint32 words[4];
};

KCD_INLINE void LoadWhole(uint32* words, const void* address, int bytes) {
  if (bytes == kBytes) __builtin_memcpy(words, static_cast<const Whole*>(address)->words, kBytes);
}

KCD_INLINE void StoreWhole(const uint32* words, void* address, int bytes) {
  if (bytes == kBytes) __builtin_memcpy(static_cast<Whole*>(address)->words, words, kBytes);
}

template <int kUnit>
KCD_INLINE void LoadPart(uint32* words, const void* address, int bytes) {
  __builtin_memcpy(words, address, bytes % kBytes);
}

template <int kUnit>
KCD_INLINE void StorePart(const uint32* words, void* address, int bytes) {
  __builtin_memcpy(address, words, bytes % kBytes);
}

#endif

}  // namespace kcd::vector
