#include "kernels/cuda/attention.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/tile_sizes.h"
#include "kernels/cuda/copy/launch.h"

namespace attnd::cuda {
namespace {

// Of the decode and short kernels' blocks, about this share can keep an H100's memory busy.
constexpr double kMemoryBusyShare = 0.4;
// A block takes longer over a byte of codes.
constexpr double kCodedBusyShare = 0.65;

// A block does `flops` operations for each key, `keys_per_step` keys at a time, at `rate` a second.
AttentionTraits TraitsOf(TileShape tile, int blocks, double flops, int keys_per_step, double rate) {
  const double seconds_per_key = flops / rate;
  // Starting, storing and a partly used step come to about two steps.
  return {.tile = tile,
          .concurrent_tiles = blocks,
          .seconds_per_tile = 2 * keys_per_step * seconds_per_key,
          .seconds_per_key = seconds_per_key,
          .split_keys = std::lcm(keys_per_step, kPageTokens),
          .fits_splits = true,
          .classified_keys = keys_per_step};
}

class CudaAttention : public AttentionKernel {
 public:
  CudaAttention(AttentionKind kind, Gpu gpu) : kind_(kind), gpu_(std::move(gpu)) {}

  std::string_view name() const final {
    constexpr std::array kNames = {"decode",       "hopper", "hopper-pair",
                                   "hopper-short", "ampere", "general"};
    return kNames[static_cast<size_t>(kind())];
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

  const TileSizes* SizesFor(const AttentionShape& shape) const {
    if (kind() == kAmpere) return FindAmpereSizes(shape);
    if (gpu().capability != 90) return nullptr;
    return kind() == kShortHopper ? FindSizes(kShortHopperSizes, shape)
                                  : FindSizes(kHopperSizes, shape);
  }
  bool Takes(const AttentionShape& shape) const override { return SizesFor(shape) != nullptr; }

  AttentionTraits Traits(const AttentionShape& shape) const override {
    // About 400, 130 and 20 TFLOP/s on an H100. That is less than it reaches without a mask, and
    // the last two are what a multiprocessor of an A100 or an L40 might.
    const TileSizes& sizes = *SizesFor(shape);
    double flops_per_multiprocessor = kind() == kAmpere ? 1e12 : 3e12;
    if (sizes.floats) flops_per_multiprocessor = 1.5e11;
    const bool paired = kind() == kPairedHopper;
    const int32_t score_copies = kind() == kAmpere ? sizes.column_groups() : 1;
    AttentionTraits traits =
        TraitsOf(paired ? PackHeadsInPair(shape, sizes.rows) : PackHeads(shape, sizes.rows),
                 gpu().multiprocessors * sizes.blocks / (paired ? 2 : 1),
                 2.0 * sizes.rows * (sizes.key_size * score_copies + sizes.value_size), sizes.keys,
                 flops_per_multiprocessor / sizes.blocks);
    if (kind() == kShortHopper) traits.busy_share = kMemoryBusyShare;
    return traits;
  }

  cudaError_t Attend(const AttentionBatch& batch, cudaStream_t stream) const override {
    if (kind() == kAmpere) return LaunchAmpereAttention(batch, stream);
    const AttentionTraits traits = Traits(batch.shape);
    if (kind() == kShortHopper)
      return LaunchShortHopperAttention(batch, traits.tile, traits.concurrent_tiles, stream);
    return LaunchHopperAttention(batch, traits.tile, traits.concurrent_tiles,
                                 kind() == kPairedHopper, stream);
  }
};

struct DecodeAttention final : CudaAttention {
  using CudaAttention::CudaAttention;

  bool Takes(const AttentionShape& shape) const override {
    return DecodeTakes(shape) || DecodeTakesCodes(shape);
  }

  AttentionTraits Traits(const AttentionShape& shape) const override {
    // About 2 TB/s on an H100.
    constexpr double kBytesPerBlock = 5e9;
    return {.tile = DecodeTile(shape),
            .concurrent_tiles = gpu().multiprocessors * DecodeBlocksOnLongTiles(shape),
            .seconds_per_tile = 6e-6,
            .seconds_per_key = std::max(shape.page().token_bytes(), 256) / kBytesPerBlock,
            .split_keys = kPageTokens,
            .fits_splits = true,
            .busy_share = AllCoded(shape.format) ? kCodedBusyShare : kMemoryBusyShare,
            .min_step_split_keys = kPageTokens};
  }

  cudaError_t Attend(const AttentionBatch& batch, cudaStream_t stream) const override {
    return LaunchDecodeAttention(batch, gpu().capability >= 90, stream);
  }
};

struct GeneralAttention final : CudaAttention {
  using CudaAttention::CudaAttention;

  bool Takes(const AttentionShape& shape) const override { return !shape.format.has_codes(); }

  AttentionTraits Traits(const AttentionShape& shape) const override {
    // About 10 TFLOP/s on an H100, with the softmax costing as much as 64 more columns.
    constexpr double kFlopsPerBlock = 7.5e10;
    const int32_t rows = GeneralTileRows(shape.value_size);
    const int32_t columns = shape.key_pitch() + RoundUp(shape.value_size, 64) + 64;
    return TraitsOf(PackHeads(shape, rows), gpu().multiprocessors, 2.0 * rows * columns,
                    kGeneralTileKeys, kFlopsPerBlock);
  }

  cudaError_t Attend(const AttentionBatch& batch, cudaStream_t stream) const override {
    return LaunchGeneralAttention(batch, stream);
  }
};

}  // namespace

std::unique_ptr<const AttentionKernel> MakeAttention(AttentionKind kind, const Gpu& gpu) {
  if (kind == AttentionKind::kDecode) return std::make_unique<DecodeAttention>(kind, gpu);
  if (kind == AttentionKind::kGeneral) return std::make_unique<GeneralAttention>(kind, gpu);
  return std::make_unique<PrefillAttention>(kind, gpu);
}

}  // namespace attnd::cuda
