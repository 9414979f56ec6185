// Chooses the fastest kernel for each request.
#include "kernels/cuda/kernels.h"

#include <algorithm>
#include <array>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/copy/launch.h"
#include "kernels/cuda/gated_delta.h"
#include "kernels/cuda/softmax.h"

namespace attnd::cuda {
namespace {

// Up to these, the recurrent kernel is faster than the chunked one, and than its own general form.
constexpr int32_t kMaxUnchunkedTokens = 2;
constexpr int32_t kMaxDecodeTokens = 4;

class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(const Gpu& gpu)
      : gpu_(gpu),
        softmax_(gpu),
        chunked_delta_(gpu),
        decode_delta_(gpu, RecurrentGatedDelta::Tuning::kDecode),
        general_delta_(gpu, RecurrentGatedDelta::Tuning::kGeneral) {
    for (size_t kind = 0; kind < attention_.size(); ++kind) {
      attention_[kind] = MakeAttention(static_cast<AttentionKind>(kind), gpu);
    }
  }

  const AttentionKernel& AttentionKernelFor(const AttentionShape& shape,
                                            const AttentionExtent& extent) const override {
    return *attention_[static_cast<size_t>(ChooseAttention(gpu_, shape, extent))];
  }

  const GatedDeltaKernel& GatedDeltaKernelFor(const GatedDeltaShape& shape,
                                              std::span<const int32_t> lengths) const override {
    const int32_t longest = lengths.empty() ? 0 : std::ranges::max(lengths);
    if (longest > kMaxUnchunkedTokens && ChunkedGatedDelta::Takes(shape)) return chunked_delta_;
    return longest <= kMaxDecodeTokens ? decode_delta_ : general_delta_;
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
  Gpu gpu_;
  // By AttentionKind.
  std::array<std::unique_ptr<const AttentionKernel>,
             static_cast<size_t>(AttentionKind::kGeneral) + 1>
      attention_;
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
