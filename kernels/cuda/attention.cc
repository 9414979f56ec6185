#include "kernels/cuda/attention.h"

#include <algorithm>

#include "kernels/cuda/attention/launch.h"

namespace attnd::cuda {
namespace {

// 32k keys of 8 heads then fill an H100, and the parts are under 1% of what is read.
constexpr int32_t kSplitKeys = 1024;

bool FitsTensorCores(const AttentionShape& shape) {
  return shape.dtype != DType::kFloat32 && shape.key_size <= 256 && shape.value_size <= 256;
}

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
  return is_hopper_ && FitsTensorCores(shape);
}

AttentionTraits HopperAttention::Traits(const AttentionShape& shape) const {
  // About 400 TFLOP/s on an H100: less than it reaches without a mask, more than with a float one.
  constexpr double kFlopsPerBlock = 3e12;
  const int32_t size = CompiledHeadSize(shape);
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

bool DecodeAttention::Takes(const AttentionShape& shape) { return FitsTensorCores(shape); }

bool DecodeAttention::Suits(const AttentionShape& shape, const AttentionExtent& extent) {
  // Each of its tiles reads the keys anew, and L2 keeps up with about four.
  const bool few_tiles =
      int64_t{extent.queries} * shape.group_size() <= int64_t{4} * kDecodeTileRows;
  return extent.queries == 1 || (few_tiles && extent.keys >= kSplitKeys / 2);
}

AttentionTraits DecodeAttention::Traits(const AttentionShape& shape) const {
  // About 2 TB/s on an H100.
  constexpr double kBytesPerMultiprocessor = 1.5e10;
  const int64_t key_bytes = ByteCount(shape.dtype, shape.key_pitch() + shape.value_pitch());
  return {.tile = DecodeTile(shape),
          .concurrent_tiles = multiprocessors_,
          .seconds_per_tile = 2e-6,
          .seconds_per_key =
              static_cast<double>(std::max<int64_t>(key_bytes, 256)) / kBytesPerMultiprocessor,
          .split_keys = kSplitKeys};
}

absl::Status DecodeAttention::Run(const AttentionBatch& batch, StreamHandle stream) const {
  if (!Takes(batch.shape)) {
    return absl::InvalidArgumentError(
        "the decode kernel needs float16 or bfloat16, and head sizes up to 256");
  }
  if (batch.tile_count == 0) return absl::OkStatus();
  auto* const queue = static_cast<cudaStream_t>(stream);
  return ToStatus(batch.phase == AttentionPhase::kMerge
                      ? LaunchMergeSplits(batch, has_early_launch_, queue)
                      : LaunchDecodeAttention(batch, queue),
                  "launching the decode attention kernel");
}

AttentionTraits GeneralAttention::Traits(const AttentionShape& shape) const {
  // About 10 TFLOP/s on an H100, with the softmax costing as much as 64 more columns.
  constexpr double kFlopsPerBlock = 7.5e10;
  const int32_t rows = GeneralTileRows(shape.value_size);
  const int32_t columns = shape.key_pitch() + RoundUp(shape.value_size, 64) + 64;
  AttentionTraits traits = TraitsOf(PackHeads(shape, rows), multiprocessors_, 2.0 * rows * columns,
                                    kGeneralTileKeys, kFlopsPerBlock);
  traits.split_keys = kSplitKeys;
  return traits;
}

absl::Status GeneralAttention::Run(const AttentionBatch& batch, StreamHandle stream) const {
  if (batch.tile_count == 0) return absl::OkStatus();
  auto* const queue = static_cast<cudaStream_t>(stream);
  return ToStatus(batch.phase == AttentionPhase::kMerge ? LaunchMergeSplits(batch, false, queue)
                                                        : LaunchGeneralAttention(batch, queue),
                  "launching the general attention kernel");
}

}  // namespace attnd::cuda
