#include "kernels/cuda/attention.h"

#include <array>
#include <utility>

#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/tile_sizes.h"
#include "kernels/cuda/copy/launch.h"

namespace attnd::cuda {
namespace {

class CudaAttention : public AttentionKernel {
 public:
  CudaAttention(AttentionKind kind, Gpu gpu) : kind_(kind), gpu_(std::move(gpu)) {}

  std::string_view name() const final {
    constexpr std::array kNames = {"decode",           "few-keys",    "hopper",
                                   "hopper-ungrouped", "hopper-pair", "hopper-pair-grouped",
                                   "hopper-short",     "ampere",      "general"};
    return kNames[static_cast<size_t>(kind())];
  }

  AttentionTraits Traits(const AttentionShape& shape) const final {
    return TraitsOf(kind_, gpu_, shape);
  }

  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const final {
    if (batch.tile_count == 0) return absl::OkStatus();
    auto* const queue = static_cast<cudaStream_t>(stream);
    if (batch.phase == AttentionPhase::kClassify) {
      const AttentionTraits traits = Traits(batch.shape);
      return ToStatus(LaunchClassifyMasks(batch, traits.tile, traits.classified_keys, queue),
                      "launching the kernel that classifies masks");
    }
    const bool dependent = gpu().capability >= 90;
    if (batch.phase == AttentionPhase::kBound) {
      const AttentionTraits traits = Traits(batch.shape);
      return ToStatus(
          LaunchBoundInputs(batch, traits.tile, traits.classified_keys, dependent, queue),
          "launching the kernel that bounds inputs");
    }
    if (batch.phase == AttentionPhase::kMerge) {
      return ToStatus(LaunchMergeSplits(batch, dependent, queue),
                      "launching the kernel that merges splits");
    }
    return ToStatus(Attend(batch, queue), "launching an attention kernel");
  }

  absl::Status Expand(const Expansion& expansion, StreamHandle stream) const final {
    return ToStatus(LaunchExpansion(expansion, static_cast<cudaStream_t>(stream)),
                    "launching the kernel that decodes codes");
  }

  virtual cudaError_t Attend(const AttentionBatch& batch, cudaStream_t stream) const = 0;
  AttentionKind kind() const { return kind_; }
  const Gpu& gpu() const { return gpu_; }

 private:
  AttentionKind kind_;
  Gpu gpu_;
};

struct PrefillAttention final : CudaAttention {
  using CudaAttention::CudaAttention;
  using enum AttentionKind;

  bool Takes(const AttentionShape& shape) const override {
    return SizesOf(kind(), gpu(), shape) != nullptr;
  }

  cudaError_t Attend(const AttentionBatch& batch, cudaStream_t stream) const override {
    if (kind() == kAmpere) return LaunchAmpereAttention(batch, stream);
    const AttentionTraits traits = Traits(batch.shape);
    if (kind() == kShortHopper)
      return LaunchShortHopperAttention(batch, traits.tile, traits.concurrent_tiles, stream);
    return LaunchHopperAttention(batch, traits.tile, traits.concurrent_tiles, IsPaired(kind()),
                                 stream);
  }
};

struct DecodeAttention final : CudaAttention {
  using CudaAttention::CudaAttention;

  bool Takes(const AttentionShape& shape) const override {
    return DecodeTakes(shape) || DecodeTakesCodes(shape);
  }

  cudaError_t Attend(const AttentionBatch& batch, cudaStream_t stream) const override {
    return LaunchDecodeAttention(batch, gpu().capability >= 90, stream);
  }
};

struct FewKeysAttention final : CudaAttention {
  using CudaAttention::CudaAttention;

  // A batch of its own would cost a step on a short context far more than this kernel saves.
  std::string_view family() const override { return "decode"; }

  bool Takes(const AttentionShape& shape) const override {
    return gpu().capability == 90 && shape.dtype != DType::kFloat32 && DecodeTakes(shape);
  }

  cudaError_t Attend(const AttentionBatch& batch, cudaStream_t stream) const override {
    return LaunchFewKeysAttention(batch, Traits(batch.shape).concurrent_tiles, stream);
  }
};

struct GeneralAttention final : CudaAttention {
  using CudaAttention::CudaAttention;

  bool Takes(const AttentionShape& shape) const override { return !shape.format.has_codes(); }

  cudaError_t Attend(const AttentionBatch& batch, cudaStream_t stream) const override {
    return LaunchGeneralAttention(batch, stream);
  }
};

}  // namespace

std::unique_ptr<const AttentionKernel> MakeAttention(AttentionKind kind, const Gpu& gpu) {
  if (kind == AttentionKind::kDecode) return std::make_unique<DecodeAttention>(kind, gpu);
  if (kind == AttentionKind::kFewKeys) return std::make_unique<FewKeysAttention>(kind, gpu);
  if (kind == AttentionKind::kGeneral) return std::make_unique<GeneralAttention>(kind, gpu);
  return std::make_unique<PrefillAttention>(kind, gpu);
}

}  // namespace attnd::cuda
