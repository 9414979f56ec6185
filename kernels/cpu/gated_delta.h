#ifndef ATTND_KERNELS_CPU_GATED_DELTA_H_
#define ATTND_KERNELS_CPU_GATED_DELTA_H_

#include "kernels/cpu/thread_pool.h"
#include "kernels/gated_delta_kernel.h"

namespace attnd::cpu {

// The gated delta rule for any shape, token by token in float32. Threads share heads and the
// columns of a head, so it never cuts a sequence into segments.
class GatedDelta final : public GatedDeltaKernel {
 public:
  // `pool` must outlive this.
  explicit GatedDelta(ThreadPool& pool) : pool_(&pool) {}

  std::string_view name() const override { return "cpu"; }
  GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                          std::span<const int32_t> lengths) const override;
  absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const override;

 private:
  ThreadPool* pool_;
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_GATED_DELTA_H_
