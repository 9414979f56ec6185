// Clusters of blocks, which share their shared memory. They came with sm_90; on older GPUs these
// compile, and must not be reached.
#ifndef ATTND_KERNELS_CUDA_CLUSTER_CUH_
#define ATTND_KERNELS_CUDA_CLUSTER_CUH_

#include <cstdint>

namespace attnd::cuda {

__device__ __forceinline__ int ClusterRank() {
  int rank = 0;
#if __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
#endif
  return rank;
}

// The two halves of a barrier for all threads of the cluster. A warp that has `written` something
// for other blocks to read pays for a fence.
__device__ __forceinline__ void ArriveInCluster([[maybe_unused]] bool written) {
#if __CUDA_ARCH__ >= 900
  if (written) {
    asm volatile("barrier.cluster.arrive;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
#endif
}

__device__ __forceinline__ void WaitForCluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// The same variable in another block's shared memory.
template <typename T>
__device__ __forceinline__ T* InClusterBlock(T* shared, [[maybe_unused]] uint32_t rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_CLUSTER_CUH_
