#ifndef ATTND_KERNELS_CPU_SOFTMAX_H_
#define ATTND_KERNELS_CPU_SOFTMAX_H_

#include "kernels/cpu/thread_pool.h"
#include "kernels/softmax_kernel.h"

namespace attnd::cpu {

// Softmax for any strides and axis, in the widest vectors that the processor has. No bit of a
// result depends on the number of threads.
class Softmax final : public SoftmaxKernel {
 public:
  // `pool` must outlive this.
  explicit Softmax(ThreadPool& pool) : pool_(&pool) {}

  SoftmaxTraits Traits(const SoftmaxProblem& problem) const override;
  absl::Status Run(std::span<const SoftmaxProblem> problems, void* scratch,
                   StreamHandle stream) const override;

 private:
  ThreadPool* pool_;
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_SOFTMAX_H_
