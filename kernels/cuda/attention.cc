#include "kernels/cuda/attention.h"

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/tile_sizes.h"

namespace attnd::cuda {
namespace {

// 32k keys of 8 heads then fill an H100, and the parts are under 1% of what is read.
constexpr int32_t kSplitKeys = 1024;

// A block does `flops` operations for each key, `keys_per_step` keys at a time, at `rate` a second.
AttentionTraits TraitsOf(TileShape tile, int blocks, double flops, int keys_per_step, double rate) {
  const double seconds_per_key = flops / rate;
  // Starting, storing and a partly used step come to about two steps.
  return {.tile = tile,
          .concurrent_tiles = blocks,
          .seconds_per_tile = 2 * keys_per_step * seconds_per_key,
          .seconds_per_key = seconds_per_key,
          .classified_keys = keys_per_step};
}

// Runs a launch of any phase. `attend(stream)` is the kernel's own.
absl::Status RunPhase(const AttentionKernel& kernel, const AttentionBatch& batch,
                      bool dependent_merge, StreamHandle stream,
                      absl::FunctionRef<cudaError_t(cudaStream_t)> attend) {
  if (batch.tile_count == 0) return absl::OkStatus();
  auto* const queue = static_cast<cudaStream_t>(stream);
  if (batch.phase == AttentionPhase::kClassify) {
    const AttentionTraits traits = kernel.Traits(batch.shape);
    return ToStatus(LaunchClassifyMasks(batch, traits.tile, traits.classified_keys, queue),
                    "launching the kernel that classifies masks");
  }
  if (batch.phase == AttentionPhase::kMerge) {
    return ToStatus(LaunchMergeSplits(batch, dependent_merge, queue),
                    "launching the kernel that merges splits");
  }
  return ToStatus(attend(queue), "launching an attention kernel");
}

}  // namespace

const TileSizes* PrefillAttention::SizesFor(const AttentionShape& shape) const {
  if (kind_ == Kind::kAmpere) return FindSizes(kAmpereSizes, shape);
  if (capability_ != 90) return nullptr;
  return kind_ == Kind::kHopper ? FindSizes(kHopperSizes, shape)
                                : FindSizes(kShortHopperSizes, shape);
}

std::string_view PrefillAttention::name() const {
  if (kind_ == Kind::kAmpere) return "ampere";
  return kind_ == Kind::kHopper ? "hopper" : "hopper-short";
}

AttentionTraits PrefillAttention::Traits(const AttentionShape& shape) const {
  // About 400 and 130 TFLOP/s on an H100. That is less than it reaches without a mask, and the
  // second is what a multiprocessor of an A100 or an L40 might.
  const double flops_per_multiprocessor = kind_ == Kind::kAmpere ? 1e12 : 3e12;
  const TileSizes& sizes = *SizesFor(shape);
  AttentionTraits traits =
      TraitsOf(PackHeads(shape, sizes.rows), multiprocessors_ * sizes.blocks,
               2.0 * sizes.rows * (sizes.key_size * sizes.column_groups() + sizes.value_size),
               sizes.keys, flops_per_multiprocessor / sizes.blocks);
  if (sizes.splits()) traits.split_keys = kSplitKeys;
  return traits;
}

absl::Status PrefillAttention::Run(const AttentionBatch& batch, StreamHandle stream) const {
  return RunPhase(*this, batch, false, stream, [&](cudaStream_t queue) {
    if (kind_ == Kind::kAmpere) return LaunchAmpereAttention(batch, queue);
    const auto launch = kind_ == Kind::kHopper ? LaunchHopperAttention : LaunchShortHopperAttention;
    return launch(batch, multiprocessors_ * SizesFor(batch.shape)->blocks, queue);
  });
}

bool DecodeAttention::Takes(const AttentionShape& shape) {
  return shape.dtype != DType::kFloat32 && shape.key_size <= 256 && shape.value_size <= 256;
}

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
  return RunPhase(*this, batch, has_dependent_launch_, stream,
                  [&](cudaStream_t queue) { return LaunchDecodeAttention(batch, queue); });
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
  return RunPhase(*this, batch, false, stream,
                  [&](cudaStream_t queue) { return LaunchGeneralAttention(batch, queue); });
}

}  // namespace attnd::cuda
