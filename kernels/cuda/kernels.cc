// Chooses the fastest kernel for each request.
#include "kernels/cuda/kernels.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/copy/launch.h"
#include "kernels/cuda/gated_delta.h"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/softmax.h"

namespace attnd::cuda {
namespace {

// Whether going token by token is faster than chunks, which cost more with gates per channel.
// `load` is the chunked kernel's blocks for each multiprocessor. Up to 1, a launch takes the time
// of its longest sequence, and beyond that the time of all its tokens.
bool PrefersRecurrent(const GatedDeltaShape& shape, std::span<const int32_t> lengths,
                      int32_t longest, double load) {
  if (!shape.gate_per_channel) return longest <= 4;
  if (load <= 1) return longest * (1 + load) <= (shape.key_size <= 128 ? 14 : 19);
  const int64_t tokens = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  return longest <= kMaxShortTokens &&
         tokens <= std::ssize(lengths) * (shape.key_size <= 128 ? 8 : 12);
}

class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(const Gpu& gpu)
      : gpu_(gpu), softmax_(gpu), chunked_delta_(gpu), short_delta_(gpu), recurrent_delta_(gpu) {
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
    const int64_t blocks =
        std::ssize(lengths) * shape.out_heads() * Slices(shape, GatedDeltaPhase::kOutput);
    const double load = static_cast<double>(blocks) / gpu_.multiprocessors;
    if (!ChunkedGatedDelta::Takes(shape) || PrefersRecurrent(shape, lengths, longest, load)) {
      return recurrent_delta_;
    }
    // A block that has a multiprocessor to itself is done sooner with warps that only solve.
    if (longest <= kMaxShortTokens && load > 1) return short_delta_;
    return chunked_delta_;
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
  ShortGatedDelta short_delta_;
  RecurrentGatedDelta recurrent_delta_;
};

}  // namespace

std::unique_ptr<const Kernels> MakeKernels(const Gpu& gpu) {
  return std::make_unique<CudaKernels>(gpu);
}

}  // namespace attnd::cuda
