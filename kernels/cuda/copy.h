#ifndef ATTND_KERNELS_CUDA_COPY_H_
#define ATTND_KERNELS_CUDA_COPY_H_

#include "kernels/copy_kernel.h"
#include "kernels/cuda/gpu.h"

namespace attnd::cuda {

// Runs on the calling thread's current GPU.
class Copier final : public CopyKernel {
 public:
  double SecondsPerByte() const override { return 4e-12; }
  absl::Status Run(const Copy* copies, int32_t count, StreamHandle stream) const override;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_COPY_H_
