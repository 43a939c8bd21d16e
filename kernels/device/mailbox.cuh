// Passes values among the blocks of a cluster. A mailbox is a barrier in shared memory that counts
// the bytes of its block's letters, and serves once. One thread opens it; all threads call
// AnnounceAll and later AwaitAll; some send; and all then await the letters, and may read them.

#pragma once

#include "kernels/device/scalar_types.cuh"
#include "kernels/device/warp.cuh"

namespace kcd::mailbox {

// The address in another block of what lies at `own` in this one.
KCD_INLINE uint32 InBlock(const void* own, uint32 block) {
  uint32 other;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other) : "r"(SharedAddress(own)), "r"(block));
  return other;
}

KCD_INLINE void Open(int64* mailbox, uint32 bytes) {
  asm volatile(
      "mbarrier.init.shared.b64 [%0], 1;\n"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
      "fence.mbarrier_init.release.cluster;" ::"r"(SharedAddress(mailbox)),
      "r"(bytes)
      : "memory");
}

KCD_INLINE void AnnounceAll() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
KCD_INLINE void AwaitAll() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// T has 4 or 8 bytes.
template <class T>
KCD_INLINE void Send(T* letter, int64* mailbox, T value, uint32 block) {
  const uint64 bits = op::BitCast<op::Bits<T>>(value);
#pragma unroll
  for (int byte = 0; byte < sizeof(T); byte += 4) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     InBlock(letter, block) + byte),
                 "r"(static_cast<uint32>(bits >> 8 * byte)), "r"(InBlock(mailbox, block))
                 : "memory");
  }
}

KCD_INLINE void AwaitLetters(int64* mailbox) {
  for (uint32 done = 0; done == 0;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], 0;\n"
        "selp.b32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(SharedAddress(mailbox))
        : "memory");
  }
}

}  // namespace kcd::mailbox
