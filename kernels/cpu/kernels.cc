#include "kernels/cpu/kernels.h"

#include "kernels/cpu/attention.h"
#include "kernels/cpu/copy.h"
#include "kernels/cpu/gated_delta.h"
#include "kernels/cpu/softmax.h"

namespace attnd::cpu {
namespace {

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(ThreadPool& pool)
      : attention_(pool), softmax_(pool), gated_delta_(pool), copier_(pool) {}

  const AttentionKernel& AttentionKernelFor(const AttentionShape& /*shape*/,
                                            const AttentionExtent& /*extent*/) const override {
    return attention_;
  }
  const SoftmaxKernel& softmax_kernel() const override { return softmax_; }
  const GatedDeltaKernel& GatedDeltaKernelFor(const GatedDeltaShape& /*shape*/,
                                              std::span<const int32_t> /*lengths*/) const override {
    return gated_delta_;
  }
  const CopyKernel& copy_kernel() const override { return copier_; }

 private:
  Attention attention_;
  Softmax softmax_;
  GatedDelta gated_delta_;
  Copier copier_;
};

}  // namespace

std::unique_ptr<const Kernels> MakeKernels(ThreadPool& pool) {
  return std::make_unique<CpuKernels>(pool);
}

}  // namespace attnd::cpu
