// Hopper's ways for warps and kernels to wait for each other.

#pragma once

#include "kernels/device/warp.cuh"

namespace kcd {

// A barrier in shared memory that counts arrivals and the bytes of asynchronous copies. It opens
// again and again, and each opening flips its phase.
class Barrier {
 public:
  void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and keeps the barrier shut until copies have delivered `bytes`.
  void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // The same, but leaves the arrival for later.
  void Expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of this parity is over. On a new barrier, phase 1 is.
  void Wait(unsigned parity) {
    asm volatile(
        "{ .reg .pred open;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1;\n"
        "@!open bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  unsigned address() const { return SharedAddress(this); }

 private:
  unsigned long long state_;
};

// Hands kStages buffers round between the threads that fill them and those that read them.
// Both sides number their uses of it from 0.
template <int kStages>
class Pipe {
 public:
  static int Stage(unsigned use) { return use % kStages; }

  void Init(int readers, int writers = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].Init(writers);
      empty_[stage].Init(readers);
    }
  }

  // Waits until the buffer is free. Returns the barrier on which to announce its contents.
  Barrier& Claim(unsigned use) {
    empty_[Stage(use)].Wait((use / kStages & 1) ^ 1);
    return full_[Stage(use)];
  }

  void Await(unsigned use) { full_[Stage(use)].Wait(use / kStages & 1); }

  void Release(unsigned use) { empty_[Stage(use)].Arrive(); }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
};

// Orders this thread's accesses to shared memory before those of wgmma and TMA.
inline void FenceForAsyncUnits() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The block's 16 numbered barriers. Number 0 is __syncthreads's.
inline void SyncNamed(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
inline void ArriveNamed(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A whole warpgroup gives registers back to the block, or takes them.
template <int kRegisters>
void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace kcd
