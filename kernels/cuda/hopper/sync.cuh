// How the warps of a specialised block wait for one another and for TMA.
#ifndef ATTND_KERNELS_CUDA_HOPPER_SYNC_CUH_
#define ATTND_KERNELS_CUDA_HOPPER_SYNC_CUH_

#include <cstdint>

#include "kernels/cuda/cluster.cuh"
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

// Of the same variable in the other block of a cluster of two.
__device__ __forceinline__ uint32_t PeerAddress(uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(ClusterRank() ^ 1));
  return address;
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

  // An arrival for each lane, and with `in_peer` as many there. One lane could arrive for all, but
  // that is no faster, and racecheck would take the others' reads for races.
  __device__ void ArriveAsWarp(bool in_peer = false) {
    __syncwarp();
    asm volatile(
        "{ .reg .pred one; elect.sync _|one, 0xffffffff;\n"
        "mbarrier.arrive.shared::cta.b64 _, [%0];\n"
        "setp.ne.and.u32 one, %2, 0, one;\n"
        "@one mbarrier.arrive.shared::cluster.b64 _, [%1], 32; }" ::"r"(address()),
        "r"(PeerAddress(address())), "r"(static_cast<uint32_t>(in_peer))
        : "memory");
    // ptxas may make a branch of the second arrival, and would then leave the warp diverged.
    __syncwarp();
  }

  __device__ void ArriveInPeer() {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(PeerAddress(address()))
                 : "memory");
  }

  // Writes the peer's `word`, which counts as 4 expected bytes of the peer's barrier.
  __device__ void SendToPeer(uint32_t& word, uint32_t value) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                     PeerAddress(SharedAddress(&word))),
                 "r"(value), "r"(PeerAddress(address()))
                 : "memory");
  }

  __device__ void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // The phase will not end before this thread's cp.async copies so far have landed.
  __device__ void ExpectOwnCopies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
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

  __device__ void Init(int reading_warps, int writers = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].Init(writers);
      empty_[stage].Init(reading_warps * kWarpSize);
    }
  }

  // Waits until `item` may be written, and returns the barrier that announces it.
  __device__ Barrier& Reserve(uint32_t item) {
    empty_[Stage(item)].Wait(Parity(item) ^ 1);
    return full_[Stage(item)];
  }

  __device__ void Await(uint32_t item) { full_[Stage(item)].Wait(Parity(item)); }

  // Called by each reading warp as a whole. If the ring is `paired`, the other block's thread fills
  // it too.
  __device__ void Release(uint32_t item, bool paired = false) {
    empty_[Stage(item)].ArriveAsWarp(paired);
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

// Comes between initialising barriers and a cluster's barrier, which then needs no fence of its
// own.
__device__ __forceinline__ void FenceBarrierInit() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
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
