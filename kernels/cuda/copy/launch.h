#ifndef ATTND_KERNELS_CUDA_COPY_LAUNCH_H_
#define ATTND_KERNELS_CUDA_COPY_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstddef>

#include "kernels/expansion.h"
#include "kernels/store.h"

namespace attnd::cuda {

cudaError_t LaunchStore(const StoreTile* tiles, size_t count, cudaStream_t stream);
cudaError_t LaunchExpansion(const Expansion& expansion, cudaStream_t stream);

// Between device and pinned memory, both aligned to 16 bytes.
inline constexpr size_t kMaxSmallCopyBytes = size_t{64} << 10;
cudaError_t LaunchSmallCopy(std::byte* to, const std::byte* from, size_t bytes,
                            cudaStream_t stream);
// The same for any size and alignment, a few microseconds slower.
cudaError_t LaunchMappedCopy(std::byte* to, const std::byte* from, size_t bytes, bool to_device,
                             cudaStream_t stream);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_COPY_LAUNCH_H_
