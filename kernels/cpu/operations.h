// The CPU's kernel for each operation. Its `pool` must outlive it.
#ifndef ATTND_KERNELS_CPU_OPERATIONS_H_
#define ATTND_KERNELS_CPU_OPERATIONS_H_

#include "kernels/attention_kernel.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/gated_delta_kernel.h"
#include "kernels/softmax_kernel.h"

namespace attnd::cpu {

// Flash attention for any shape, in the widest vectors that the processor has.
class Attention final : public AttentionKernel {
 public:
  explicit Attention(ThreadPool& pool) : pool_(&pool) {}

  std::string_view name() const override { return "cpu"; }
  AttentionTraits Traits(const AttentionShape& shape) const override;
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override;

 private:
  ThreadPool* pool_;
};

// Softmax for any strides and axis, in the widest vectors that the processor has. No bit of a
// result depends on the number of threads.
class Softmax final : public SoftmaxKernel {
 public:
  explicit Softmax(ThreadPool& pool) : pool_(&pool) {}

  SoftmaxTraits Traits(const SoftmaxProblem& problem) const override;
  absl::Status Run(std::span<const SoftmaxProblem> problems, void* scratch,
                   StreamHandle stream) const override;

 private:
  ThreadPool* pool_;
};

// The gated delta rule for any shape, token by token in float32. Threads share heads and the
// columns of a head, so it never cuts a sequence into segments.
class GatedDelta final : public GatedDeltaKernel {
 public:
  explicit GatedDelta(ThreadPool& pool) : pool_(&pool) {}

  std::string_view name() const override { return "cpu"; }
  GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                          std::span<const int32_t> lengths) const override;
  absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const override;

 private:
  ThreadPool* pool_;
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_OPERATIONS_H_
