// Chooses the fastest kernel for each request.
#include "kernels/cuda/kernels.h"

#include <algorithm>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/copy/launch.h"
#include "kernels/cuda/gated_delta.h"
#include "kernels/cuda/softmax.h"

namespace attnd::cuda {
namespace {

// Up to here, the time that large tiles lose at a sequence's ends outweighs their speed.
constexpr int32_t kMaxShortKeys = 1024;
// Up to here, moving the state takes longer than the recurrent kernel's arithmetic.
constexpr int32_t kMaxDecodeTokens = 4;

class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(const Gpu& gpu)
      : hopper_(MakeAttention(AttentionKind::kHopper, gpu)),
        short_hopper_(MakeAttention(AttentionKind::kShortHopper, gpu)),
        ampere_(MakeAttention(AttentionKind::kAmpere, gpu)),
        decode_(MakeAttention(AttentionKind::kDecode, gpu)),
        general_(MakeAttention(AttentionKind::kGeneral, gpu)),
        softmax_(gpu),
        chunked_delta_(gpu),
        decode_delta_(gpu, RecurrentGatedDelta::Tuning::kDecode),
        general_delta_(gpu, RecurrentGatedDelta::Tuning::kGeneral) {}

  const AttentionKernel& AttentionKernelFor(const AttentionShape& shape,
                                            const AttentionExtent& extent) const override {
    if (decode_->Takes(shape) && DecodeSuits(shape, extent)) return *decode_;
    if (short_hopper_->Takes(shape) && extent.keys <= kMaxShortKeys) return *short_hopper_;
    if (hopper_->Takes(shape)) return *hopper_;
    if (ampere_->Takes(shape)) return *ampere_;
    return *general_;
  }

  const GatedDeltaKernel& GatedDeltaKernelFor(const GatedDeltaShape& shape,
                                              std::span<const int32_t> lengths) const override {
    if (lengths.empty() || std::ranges::max(lengths) <= kMaxDecodeTokens) return decode_delta_;
    if (chunked_delta_.Takes(shape)) return chunked_delta_;
    return general_delta_;
  }

  const SoftmaxKernel& softmax_kernel() const override { return softmax_; }

  double StoreSecondsPerByte() const override { return 4e-12; }
  absl::Status RunStore(std::span<const StoreTile> tiles, StreamHandle stream) const override {
    return ToStatus(LaunchStore(tiles.data(), tiles.size(), static_cast<cudaStream_t>(stream)),
                    "launching the store kernel");
  }

  absl::Status Upload(std::span<const std::byte> from, std::byte* to,
                      StreamHandle stream) const override {
    return ToStatus(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice,
                                    static_cast<cudaStream_t>(stream)),
                    "copying a plan's tables");
  }

 private:
  std::unique_ptr<const AttentionKernel> hopper_;
  std::unique_ptr<const AttentionKernel> short_hopper_;
  std::unique_ptr<const AttentionKernel> ampere_;
  std::unique_ptr<const AttentionKernel> decode_;
  std::unique_ptr<const AttentionKernel> general_;
  Softmax softmax_;
  ChunkedGatedDelta chunked_delta_;
  RecurrentGatedDelta decode_delta_;
  RecurrentGatedDelta general_delta_;
};

}  // namespace

std::unique_ptr<const Kernels> MakeKernels(const Gpu& gpu) {
  return std::make_unique<CudaKernels>(gpu);
}

}  // namespace attnd::cuda
