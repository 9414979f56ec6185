// Programmatic dependent launch: a kernel's blocks start while the kernel before it in the stream
// is finishing, which hides a few microseconds between short kernels. It came with sm_90; on older
// GPUs the device functions do nothing, and LaunchDependent must not be called.
#ifndef ATTND_KERNELS_CUDA_DEPENDENT_LAUNCH_CUH_
#define ATTND_KERNELS_CUDA_DEPENDENT_LAUNCH_CUH_

#include <cuda_runtime.h>

#include <cstddef>

namespace attnd::cuda {

// The kernel must call AwaitPreviousKernel before it touches what that kernel may write.
template <typename Arguments>
cudaError_t LaunchDependent(void (*kernel)(Arguments), dim3 blocks, int threads,
                            size_t shared_bytes, cudaStream_t stream, const Arguments& arguments,
                            unsigned cluster_blocks = 1) {
  // The limit belongs to the kernel and not the launch, so all its launches must pass one size.
  if (shared_bytes > size_t{48} << 10) {
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes));
    if (error != cudaSuccess) return error;
  }
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {cluster_blocks, 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = blocks,
                                     .blockDim = dim3(threads),
                                     .dynamicSmemBytes = shared_bytes,
                                     .stream = stream,
                                     .attrs = attributes,
                                     .numAttrs = cluster_blocks > 1 ? 2U : 1U};
  return cudaLaunchKernelEx(&config, kernel, arguments);
}

// Waits until that kernel has ended and its writes can be seen.
__device__ __forceinline__ void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or ended.
__device__ __forceinline__ void AllowDependentLaunch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_DEPENDENT_LAUNCH_CUH_
