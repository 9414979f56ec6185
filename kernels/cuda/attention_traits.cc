// What the planners know of each attention kernel: its tiles, and what they cost.
#include <algorithm>
#include <cstdint>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/tile_sizes.h"

namespace attnd::cuda {
namespace {

using enum AttentionKind;

// Of the decode and short kernels' blocks, about this share can keep an H100's memory busy.
constexpr double kMemoryBusyShare = 0.4;
// A block takes longer over a byte of codes.
constexpr double kCodedBusyShare = 0.65;
// Splits of a step or two would have parts so large that few requests fit in a batch.
constexpr int32_t kMinRoughSplitKeys = 256;

// A block does `flops` operations for each key, `keys_per_step` keys at a time, at `rate` a second.
AttentionTraits CautiousTraits(TileShape tile, int blocks, double flops, int keys_per_step,
                               double rate) {
  const double seconds_per_key = flops / rate;
  // Starting, storing and a partly used step come to about two steps.
  return {.tile = tile,
          .concurrent_tiles = blocks,
          .seconds_per_tile = 2 * keys_per_step * seconds_per_key,
          .seconds_per_key = seconds_per_key,
          .split_keys = keys_per_step,
          .fits_splits = true,
          .classified_keys = keys_per_step};
}

// For the kernels whose pace has not been fitted. On a full H100, they take `share` of the cautious
// time. A block that has a multiprocessor to itself cannot keep it busy.
AttentionPace RoughPace(const Gpu& gpu, const AttentionTraits& traits, double share) {
  const double busy = share * traits.seconds_per_key / traits.concurrent_tiles;
  const double lone = std::max(0.6 * traits.concurrent_tiles, 1.0 * gpu.multiprocessors) * busy;
  return {.lone_seconds_per_key = lone,
          .busy_seconds_per_key = traits.concurrent_tiles > gpu.multiprocessors ? busy : 0,
          .start_keys = static_cast<float>(2 * traits.split_keys),
          .min_split_keys = kMinRoughSplitKeys};
}

AttentionPace HopperPace(AttentionKind kind, const Gpu& gpu, const AttentionShape& shape,
                         const TileSizes& sizes, TileShape tile) {
  // The softmax takes as long as 34 columns.
  const double work = 1.0 * sizes.rows * sizes.column_groups() * (sizes.key_size + 34);
  const double tma_seconds = shape.key_size <= kMaxSlowTmaSize ? 4.3e-9 : 0;
  const auto step = static_cast<float>(sizes.keys);
  if (kind == kShortHopper) {
    const double busy_seconds = 5.85e-13 * work * ShortHopperSlowdown(shape);
    return {.launch_seconds = 8.4e-6,
            .lone_seconds_per_key = 7.1e-9,
            .busy_seconds_per_key = std::max(busy_seconds, tma_seconds) / gpu.multiprocessors,
            .start_keys = 1.1F * step};
  }
  // A pair reads L2 half as often, which leaves power for a faster clock.
  return {.launch_seconds = 9.3e-6,
          .lone_seconds_per_key = (IsPaired(kind) ? 4.63e-13 : 4.68e-13) * work,
          .busy_seconds_per_key = tma_seconds / gpu.multiprocessors,
          .start_keys = 2.5F * step,
          .row_groups = sizes.rows / AttentionPace::kGroupRows,
          .cuts_last_wave = AttentionPace::kGroupRows % tile.heads == 0};
}

AttentionTraits PrefillTraits(AttentionKind kind, const Gpu& gpu, const AttentionShape& shape) {
  // About 400, 130 and 20 TFLOP/s on an H100. That is less than it reaches without a mask, and
  // the last two are what a multiprocessor of an A100 or an L40 might.
  const TileSizes& sizes = *SizesOf(kind, gpu, shape);
  double flops_per_multiprocessor = kind == kAmpere ? 1e12 : 3e12;
  if (sizes.floats) flops_per_multiprocessor = 1.5e11;
  const TileShape tile = TileOf(kind, shape, sizes);
  const int32_t score_copies = kind == kAmpere ? sizes.column_groups() : 1;
  AttentionTraits traits =
      CautiousTraits(tile, gpu.multiprocessors * sizes.blocks / (IsPaired(kind) ? 2 : 1),
                     2.0 * sizes.rows * (sizes.key_size * score_copies + sizes.value_size),
                     sizes.keys, flops_per_multiprocessor / sizes.blocks);
  traits.pace =
      kind == kAmpere ? RoughPace(gpu, traits, 0.4) : HopperPace(kind, gpu, shape, sizes, tile);
  if (kind == kShortHopper) traits.busy_share = kMemoryBusyShare;
  return traits;
}

AttentionTraits DecodeTraits(const Gpu& gpu, const AttentionShape& shape) {
  // About 2 TB/s on an H100.
  constexpr double kBytesPerBlock = 5e9;
  const bool coded = AllCoded(shape.format);
  const int32_t head_bytes = HeadBytes(shape.dtype, DecodeSize(shape));
  const double work = head_bytes * (coded ? kCodedBusyShare / kMemoryBusyShare : 1);
  return {.tile = DecodeTile(shape),
          .concurrent_tiles = gpu.multiprocessors * DecodeBlocksOnLongTiles(shape),
          .seconds_per_tile = 6e-6,
          .seconds_per_key = std::max(shape.page().token_bytes(), 256) / kBytesPerBlock,
          .split_keys = kPageTokens,
          .fits_splits = true,
          // Its blocks for large heads have only two warps.
          .max_unsplit_keys = DecodeSize(shape) > 128 ? 160 : kMaxUnsplitKeys,
          .pace = {.launch_seconds = 6.1e-6,
                   .lone_seconds_per_key = 2.65e-9 + 8.8e-11 * work / DecodeWarpsFor(head_bytes),
                   .busy_seconds_per_key = 2.4e-11 * work / gpu.multiprocessors,
                   .start_keys = 170},
          .busy_share = coded ? kCodedBusyShare : kMemoryBusyShare,
          .min_step_split_keys = kPageTokens,
          .prefetches_pages = true};
}

AttentionTraits FewKeysTraits(const Gpu& gpu, const AttentionShape& shape) {
  return {.tile = DecodeTile(shape),
          .concurrent_tiles = gpu.multiprocessors * FewKeysBlocks(DecodeSize(shape)),
          .seconds_per_tile = 4e-6,
          .seconds_per_key = 1e-7,
          .prefetches_pages = true,
          .needs_plain = true};
}

AttentionTraits GeneralTraits(const Gpu& gpu, const AttentionShape& shape) {
  // About 10 TFLOP/s on an H100, with the softmax costing as much as 64 more columns.
  constexpr double kFlopsPerBlock = 7.5e10;
  const int32_t rows = GeneralTileRows(shape.value_size);
  const int32_t columns = shape.key_pitch() + RoundUp(shape.value_size, 64) + 64;
  AttentionTraits traits = CautiousTraits(PackHeads(shape, rows), gpu.multiprocessors,
                                          2.0 * rows * columns, kGeneralTileKeys, kFlopsPerBlock);
  traits.pace = RoughPace(gpu, traits, 1);
  return traits;
}

}  // namespace

const TileSizes* SizesOf(AttentionKind kind, const Gpu& gpu, const AttentionShape& shape) {
  if (kind == kAmpere) return FindAmpereSizes(shape);
  if (gpu.capability != 90) return nullptr;
  return kind == kShortHopper ? FindSizes(kShortHopperSizes, shape)
                              : FindSizes(kHopperSizes, shape);
}

TileShape TileOf(AttentionKind kind, const AttentionShape& shape, const TileSizes& sizes) {
  const bool grouped = kind != kUngroupedHopper && kind != kPairedHopper;
  TileShape tile = grouped ? PackHeads(shape, sizes.rows) : PackWholeRows(shape, sizes.rows);
  if (IsPaired(kind)) tile.queries *= 2;
  return tile;
}

AttentionTraits TraitsOf(AttentionKind kind, const Gpu& gpu, const AttentionShape& shape) {
  AttentionTraits traits = [&] {
    if (kind == kDecode) return DecodeTraits(gpu, shape);
    if (kind == kFewKeys) return FewKeysTraits(gpu, shape);
    return kind == kGeneral ? GeneralTraits(gpu, shape) : PrefillTraits(kind, gpu, shape);
  }();
  traits.pace.multiprocessors = gpu.multiprocessors;
  return traits;
}

}  // namespace attnd::cuda
