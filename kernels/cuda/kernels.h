#ifndef ATTND_KERNELS_CUDA_KERNELS_H_
#define ATTND_KERNELS_CUDA_KERNELS_H_

#include <memory>

#include "kernels/cuda/gpu.h"
#include "kernels/kernels.h"

namespace attnd::cuda {

// `gpu` is from SelectGpu, perhaps with lower limits. Plans run on the calling thread's current
// GPU.
std::unique_ptr<const Kernels> MakeKernels(const Gpu& gpu);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_KERNELS_H_
