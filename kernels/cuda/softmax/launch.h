// The entry points of the CUDA softmax kernels.
#ifndef ATTND_KERNELS_CUDA_SOFTMAX_LAUNCH_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/softmax/plan.h"

namespace attnd::cuda {

// Part of a line: its largest score, and the sum of exp(s - max).
struct alignas(8) Summary {
  float max;
  float sum;
};

// Problems of one variant. They travel as the kernel's arguments, so that
// a block waits for no memory before it asks for its rows.
struct SoftmaxLaunch {
  static constexpr int kMaxProblems = 16;

  struct Entry {
    SoftmaxPlan plan;
    // [lines, slices], if the plan takes two launches.
    Summary* summaries = nullptr;
    uint32_t first_block = 0;
  };

  int32_t count = 0;
  uint32_t blocks = 0;
  int32_t shared_bytes = 0;
  // Whether any entry takes two launches.
  bool twice = false;
  Entry entries[kMaxProblems];

  const SoftmaxVariant& variant() const { return entries[0].plan.variant; }

  ATTND_HOST_DEVICE const Entry& Find(uint32_t block) const {
    int index = count - 1;
    while (index > 0 && block < entries[index].first_block) --index;
    return entries[index];
  }
};

cudaError_t LaunchShortRows(const SoftmaxLaunch& launch, cudaStream_t stream);
cudaError_t LaunchRegisters(const SoftmaxLaunch& launch, cudaStream_t stream);
// kShared and kCluster. No launch on this GPU asks for more than `shared_limit` bytes.
cudaError_t LaunchShared(const SoftmaxLaunch& launch, int shared_limit, cudaStream_t stream);
cudaError_t LaunchTwoPass(const SoftmaxLaunch& launch, cudaStream_t stream);
cudaError_t LaunchStrided(const SoftmaxLaunch& launch, cudaStream_t stream);

// The largest cluster that the current GPU can run with `shared_bytes` a block.
int LargestSoftmaxCluster(int shared_bytes);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_LAUNCH_H_
