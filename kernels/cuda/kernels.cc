// Chooses the fastest kernel for each request.
#include "kernels/cuda/kernels.h"

#include <algorithm>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/copy.h"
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
      : hopper_(gpu, PrefillAttention::Kind::kHopper),
        short_hopper_(gpu, PrefillAttention::Kind::kShortHopper),
        ampere_(gpu, PrefillAttention::Kind::kAmpere),
        decode_(gpu),
        general_(gpu),
        softmax_(gpu),
        chunked_delta_(gpu),
        decode_delta_(gpu, RecurrentGatedDelta::Tuning::kDecode),
        general_delta_(gpu, RecurrentGatedDelta::Tuning::kGeneral) {}

  const AttentionKernel& AttentionKernelFor(const AttentionShape& shape,
                                            const AttentionExtent& extent) const override {
    if (DecodeAttention::Takes(shape) && DecodeAttention::Suits(shape, extent)) return decode_;
    if (short_hopper_.Takes(shape) && extent.keys <= kMaxShortKeys) return short_hopper_;
    if (hopper_.Takes(shape)) return hopper_;
    if (ampere_.Takes(shape)) return ampere_;
    return general_;
  }

  const GatedDeltaKernel& GatedDeltaKernelFor(const GatedDeltaShape& shape,
                                              std::span<const int32_t> lengths) const override {
    if (lengths.empty() || std::ranges::max(lengths) <= kMaxDecodeTokens) return decode_delta_;
    if (chunked_delta_.Takes(shape)) return chunked_delta_;
    return general_delta_;
  }

  const SoftmaxKernel& softmax_kernel() const override { return softmax_; }
  const CopyKernel& copy_kernel() const override { return copier_; }

  absl::Status Upload(std::span<const std::byte> from, std::byte* to,
                      StreamHandle stream) const override {
    return ToStatus(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice,
                                    static_cast<cudaStream_t>(stream)),
                    "copying a plan's tables");
  }

 private:
  PrefillAttention hopper_;
  PrefillAttention short_hopper_;
  PrefillAttention ampere_;
  DecodeAttention decode_;
  GeneralAttention general_;
  Softmax softmax_;
  ChunkedGatedDelta chunked_delta_;
  RecurrentGatedDelta decode_delta_;
  RecurrentGatedDelta general_delta_;
  Copier copier_;
};

}  // namespace

std::unique_ptr<const Kernels> MakeKernels(const Gpu& gpu) {
  return std::make_unique<CudaKernels>(gpu);
}

}  // namespace attnd::cuda
