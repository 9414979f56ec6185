// How the warps of a specialised block wait for one another and for TMA.
#ifndef ATTND_KERNELS_CUDA_HOPPER_SYNC_CUH_
#define ATTND_KERNELS_CUDA_HOPPER_SYNC_CUH_

#include <cstdint>

#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

inline constexpr int kWarpgroupSize = 128;

// True in one lane of a converged warp.
__device__ __forceinline__ bool ElectOne() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// An mbarrier in shared memory. A phase ends when its arrivals and expected bytes have all come.
class Barrier {
 public:
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the latest phase of this parity. A new barrier has just ended an odd one.
  __device__ void Wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// The barriers of a ring of buffers that one thread fills and several warps read. Both sides
// number the items from 0.
template <int kStages>
class Ring {
 public:
  __device__ static uint32_t Stage(uint32_t item) { return item % kStages; }

  __device__ void Init(int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].Init(1);
      empty_[stage].Init(reading_warps);
    }
  }

  // Waits until `item` may be written, and returns the barrier that announces it.
  __device__ Barrier& Reserve(uint32_t item) {
    empty_[Stage(item)].Wait(Parity(item) ^ 1);
    return full_[Stage(item)];
  }

  __device__ void Await(uint32_t item) { full_[Stage(item)].Wait(Parity(item)); }

  // Called by each reading warp as a whole.
  __device__ void Release(uint32_t item) {
    if (ElectOne()) empty_[Stage(item)].Arrive();
  }

 private:
  __device__ static uint32_t Parity(uint32_t item) { return item / kStages % 2; }

  Barrier full_[kStages];
  Barrier empty_[kStages];
};

// Named barriers, for `threads` of a block's threads. Barrier 0 belongs to __syncthreads.
__device__ __forceinline__ void SyncNamed(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void ArriveNamed(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Makes this thread's writes to shared memory visible to the tensor cores and TMA.
__device__ __forceinline__ void FenceSharedWrites() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Move registers between warpgroups. Each thread ends up with kRegisters.
template <int kRegisters>
__device__ __forceinline__ void GiveUpRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void ClaimRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_HOPPER_SYNC_CUH_
