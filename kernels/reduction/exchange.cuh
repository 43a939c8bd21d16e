// Passes small values between the lanes of a warp, the warps of a block and the blocks of a
// cluster.

#pragma once

#include "kernels/device/scalar_types.cuh"
#include "kernels/device/warp.cuh"

namespace kcd::reduction {

template <class T>
KCD_INLINE T ShuffleXor(T value, int mask) {
  if constexpr (requires { value.value; }) {
    const auto [first, second] = value;
    return {ShuffleXor(first, mask), ShuffleXor(second, mask)};
  } else if constexpr (sizeof(T) < 4) {
    return static_cast<T>(__shfl_xor_sync(kAllLanes, static_cast<int>(value), mask));
  } else {
    return __shfl_xor_sync(kAllLanes, value, mask);
  }
}

template <int kBytes>
KCD_INLINE void* ScratchBytes() {
  __shared__ __align__(16) uint8 bytes[kBytes];
  return bytes;
}

// The same shared memory for every T. The block must synchronise after each use.
template <class T, int kBytes>
KCD_INLINE T* Scratch() {
  return static_cast<T*>(ScratchBytes<kBytes>());
}

// A block's place in shared memory for one value from each block of its cluster. It serves once:
// Open, then AnnounceMailboxes and AwaitMailboxes, then Send, and then Receive.
template <class T, int kBlocks>
class Mailbox {
 public:
  KCD_INLINE void Open() {
    if (threadIdx.x != 0) return;
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1;\n"
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
        "fence.mbarrier_init.release.cluster;" ::"r"(SharedAddress(&barrier_)),
        "n"(sizeof letters_)
        : "memory");
  }

  // Every thread of the block has the same value.
  KCD_INLINE void Send(T value) {
    if (threadIdx.x >= kBlocks) return;
    const Letter letter = {.value = value};
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
              InBlock(&letters_[blockIdx.y].words[i], threadIdx.x)),
          "r"(letter.words[i]), "r"(InBlock(&barrier_, threadIdx.x))
          : "memory");
    }
  }

  KCD_INLINE T Receive(uint32 block) {
    for (uint32 done = 0; done == 0;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], 0;\n"
          "selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(SharedAddress(&barrier_))
          : "memory");
    }
    return letters_[block].value;
  }

 private:
  enum : int { kWords = (sizeof(T) + 3) / 4 };
  union Letter {
    T value;
    uint32 words[kWords];
  };

  static KCD_INLINE uint32 InBlock(const void* own, uint32 block) {
    uint32 other;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other) : "r"(SharedAddress(own)), "r"(block));
    return other;
  }

  uint64 barrier_;
  Letter letters_[kBlocks];
};

KCD_INLINE void AnnounceMailboxes() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
KCD_INLINE void AwaitMailboxes() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

}  // namespace kcd::reduction
