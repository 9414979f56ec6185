#ifndef ATTND_KERNELS_CUDA_COPY_LAUNCH_H_
#define ATTND_KERNELS_CUDA_COPY_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/copy.h"

namespace attnd::cuda {

cudaError_t LaunchCopies(const Copy* copies, int32_t count, cudaStream_t stream);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_COPY_LAUNCH_H_
