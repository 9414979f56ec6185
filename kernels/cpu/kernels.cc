#include "kernels/cpu/kernels.h"

#include "kernels/cpu/operations.h"

namespace attnd::cpu {
namespace {

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(ThreadPool& pool)
      : attention_(pool), softmax_(pool), gated_delta_(pool), pool_(&pool) {}

  const AttentionKernel& AttentionKernelFor(const AttentionShape& /*shape*/,
                                            const AttentionExtent& /*extent*/) const override {
    return attention_;
  }
  const SoftmaxKernel& softmax_kernel() const override { return softmax_; }
  const GatedDeltaKernel& GatedDeltaKernelFor(const GatedDeltaShape& /*shape*/,
                                              std::span<const int32_t> /*lengths*/) const override {
    return gated_delta_;
  }

  // Page faults included.
  double StoreSecondsPerByte() const override { return 0.5e-9; }
  absl::Status RunStore(std::span<const StoreTile> tiles, StreamHandle /*stream*/) const override {
    double bytes = 0;
    for (const StoreTile& tile : tiles) bytes += static_cast<double>(tile.cost());
    pool_->ShareIfWorthIt(bytes * StoreSecondsPerByte(), std::ssize(tiles),
                          [&](int64_t index) { tiles[index].RunOnHost(); });
    return absl::OkStatus();
  }

 private:
  Attention attention_;
  Softmax softmax_;
  GatedDelta gated_delta_;
  ThreadPool* pool_;
};

}  // namespace

std::unique_ptr<const Kernels> MakeKernels(ThreadPool& pool) {
  return std::make_unique<CpuKernels>(pool);
}

}  // namespace attnd::cpu
