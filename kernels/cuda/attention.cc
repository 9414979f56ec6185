#include "kernels/cuda/attention.h"

#include "kernels/cuda/attention/launch.h"

namespace attnd::cuda {
namespace {

// A block does `flops` operations for each key, `keys_per_step` keys at a time, at `rate` a second.
AttentionTraits TraitsOf(TileShape tile, int blocks, double flops, int keys_per_step, double rate) {
  const double seconds_per_key = flops / rate;
  // Starting, storing and a partly used step come to about two steps.
  return {.tile = tile,
          .concurrent_tiles = blocks,
          .seconds_per_tile = 2 * keys_per_step * seconds_per_key,
          .seconds_per_key = seconds_per_key};
}

}  // namespace

bool HopperAttention::Takes(const AttentionShape& shape) const {
  return is_hopper_ && shape.dtype != DType::kFloat32 && shape.key_size <= 256 &&
         shape.value_size <= 256;
}

AttentionTraits HopperAttention::Traits(const AttentionShape& shape) const {
  // About 400 TFLOP/s on an H100: less than it reaches without a mask, more than with a float one.
  constexpr double kFlopsPerBlock = 3e12;
  const int32_t size = HopperHeadSize(shape);
  const int32_t rows = HopperTileRows(size);
  return TraitsOf(PackHeads(shape, rows), multiprocessors_, 4.0 * rows * size, HopperTileKeys(size),
                  kFlopsPerBlock);
}

absl::Status HopperAttention::Run(const AttentionBatch& batch, StreamHandle stream) const {
  if (!Takes(batch.shape)) {
    return absl::InvalidArgumentError(
        "the Hopper kernel needs sm_90, float16 or bfloat16, and head sizes up to 256");
  }
  if (batch.tile_count == 0) return absl::OkStatus();
  return ToStatus(LaunchHopperAttention(batch, multiprocessors_, static_cast<cudaStream_t>(stream)),
                  "launching the Hopper attention kernel");
}

AttentionTraits GeneralAttention::Traits(const AttentionShape& shape) const {
  // About 10 TFLOP/s on an H100, with the softmax costing as much as 64 more columns.
  constexpr double kFlopsPerBlock = 7.5e10;
  const int32_t rows = GeneralTileRows(shape.value_size);
  const int32_t columns = shape.key_pitch() + RoundUp(shape.value_size, 64) + 64;
  return TraitsOf(PackHeads(shape, rows), multiprocessors_, 2.0 * rows * columns, kGeneralTileKeys,
                  kFlopsPerBlock);
}

absl::Status GeneralAttention::Run(const AttentionBatch& batch, StreamHandle stream) const {
  if (batch.tile_count == 0) return absl::OkStatus();
  return ToStatus(LaunchGeneralAttention(batch, static_cast<cudaStream_t>(stream)),
                  "launching the general attention kernel");
}

}  // namespace attnd::cuda
