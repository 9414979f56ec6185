#ifndef ATTND_KERNELS_CPU_ATTENTION_H_
#define ATTND_KERNELS_CPU_ATTENTION_H_

#include "kernels/attention_kernel.h"
#include "kernels/cpu/thread_pool.h"

namespace attnd::cpu {

// Flash attention for any shape, in the widest vectors that the processor has.
class Attention final : public AttentionKernel {
 public:
  // `pool` must outlive this.
  explicit Attention(ThreadPool& pool) : pool_(&pool) {}

  std::string_view name() const override { return "cpu"; }
  AttentionTraits Traits(const AttentionShape& shape) const override;
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override;

 private:
  ThreadPool* pool_;
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_ATTENTION_H_
