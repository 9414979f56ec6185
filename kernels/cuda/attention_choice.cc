// Chooses a request's attention kernel. The constants fit an H100's times on 8,000 shapes.
// TimeModel decides where tiles are few.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <tuple>
#include <utility>

#include "kernels/attention_splits.h"
#include "kernels/attention_time.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/tile_sizes.h"

namespace attnd::cuda {
namespace {

using enum AttentionKind;

// With fewer keys, a decode tile of several queries is not split, and takes too long alone.
constexpr int32_t kMinDecodeKeys = 512;
// Up to here, it costs little that each of a few decode tiles reads the keys.
constexpr int32_t kMaxRereadKeys = 32;
// Up to here a kernel's start matters more than its speed, and smaller blocks start sooner.
constexpr int32_t kMaxShortKeys = 1024;
// In up to so many waves of large tiles, much depends on how well those are filled.
constexpr double kMaxPredictedWaves = 4;
// TMA reads long contexts a few percent faster than the decode kernel. Steps under this size gain
// more from sharing a launch with each other, whatever their lengths.
constexpr double kMinTmaStepBytes = 256 << 20;
// Each decode tile reads the codes anew. Past so many, it is quicker to decode them once.
constexpr int64_t kMaxCodedDecodeTiles = 8;

// The work of all tiles, the padding of their rows, keys and heads included.
double PaddedWork(AttentionKind kind, const AttentionShape& shape, const AttentionExtent& extent,
                  const TileSizes& sizes) {
  const TileShape tile = TileOf(kind, shape, sizes);
  const int32_t rows = sizes.rows * (IsPaired(kind) ? 2 : 1);
  const double mean_keys = extent.total_scores / extent.total_queries;
  double keys = mean_keys == extent.keys ? std::ceil(mean_keys / sizes.keys) * sizes.keys
                                         : mean_keys + sizes.keys / 2.0;
  // A tile walks the keys that any of its queries sees.
  if (extent.keys >= 256) keys += tile.queries / 2.0;
  // Starting and storing a tile take about one more step, and the softmax as long as 64 columns.
  return CountUnsplitTiles(shape, extent, tile) * rows *
         TimeOfUsedRows(extent, tile, sizes.rows / AttentionPace::kGroupRows) *
         (keys + sizes.keys) * (sizes.key_size + 64);
}

// The decode kernel starts and ends about 1.5 microseconds sooner than the others. That outweighs
// reading the keys for every 16 rows, while tiles are few and short.
bool IsSmall(const Gpu& gpu, const AttentionShape& shape, const AttentionExtent& extent) {
  struct Limits {
    // For several queries, or for blocks of two warps.
    int32_t keys;
    // The tiles of a multiprocessor may take as long as starting so many, where a start takes as
    // long as `start_keys`.
    double tiles;
    double start_keys;
  };
  // By DecodeSize.
  constexpr std::array<Limits, 4> kLimits = {
      {{kMaxShortKeys, 4.5, 256}, {kMaxShortKeys, 3.2, 256}, {128, 4.5, 64}, {128, 3.4, 64}}};
  const int32_t size = DecodeSize(shape);
  const Limits& limits = kLimits[size / 64 - 1];
  if ((extent.queries > 1 || size > 128) && extent.keys > limits.keys) return false;
  return CountUnsplitTiles(shape, extent, DecodeTile(shape)) *
             (1 + extent.keys / limits.start_keys) <=
         limits.tiles * gpu.multiprocessors;
}

// That kernel starts and ends sooner still, but has little under way at once.
bool HasFewKeys(const Gpu& gpu, const AttentionShape& shape, const AttentionExtent& extent) {
  if (!extent.plain) return false;
  // Times are in keys of one of its tiles.
  struct Costs {
    double start;
    // With so many elements of K, a tile takes twice as long for each key, as fewer blocks fit.
    double crowding;
    // Of the other kernels: how much later they start, and what one of their smallest tiles takes.
    double other_start;
    double other_tile;
    int32_t other_rows;
  };
  const int32_t size = DecodeSize(shape);
  const Costs costs = size > 128 ? Costs{2, 9e3, 570, 100, 128} : Costs{19, 43e3, 380, 90, 64};
  const double keys = RoundUp(extent.keys, 16);
  const double own_tile = costs.start + keys * (1 + keys * size / costs.crowding);
  const double other_tiles = CountUnsplitTiles(shape, extent, PackHeads(shape, costs.other_rows));
  return own_tile * CountUnsplitTiles(shape, extent, DecodeTile(shape)) <=
         costs.other_start * gpu.multiprocessors + costs.other_tile * other_tiles;
}

bool IsForTma(const AttentionShape& shape, const AttentionExtent& extent) {
  const double bytes = extent.total_keys * shape.kv_heads * shape.page().token_bytes();
  return bytes > kMinTmaStepBytes && extent.keys > kMaxShortKeys &&
         shape.key_size > kMaxSlowTmaSize && FillsSectors(shape);
}

bool PrefersDecode(const Gpu& gpu, const AttentionShape& shape, const AttentionExtent& extent,
                   int64_t rows) {
  if (IsForTma(shape, extent)) return false;
  // The other kernels would take these in several waves of nearly empty tiles.
  const bool many_heads = extent.sequences * shape.kv_heads > gpu.multiprocessors;
  if (rows <= kDecodeTileRows) {
    return extent.queries <= 1 || extent.keys >= kMinDecodeKeys || many_heads;
  }
  // They have no smaller tiles for large heads, where that holds for a few more rows.
  return many_heads && DecodeSize(shape) > 128 && rows <= int64_t{2} * kDecodeTileRows &&
         extent.keys <= kMaxRereadKeys;
}

// Whether tiles of whole groups leave so many rows empty that they come to more tiles. With groups
// of 3, 128 queries are four tiles of 42.
bool GroupsOverflow(const AttentionShape& shape, const AttentionExtent& extent,
                    const TileSizes& sizes) {
  return CountUnsplitTiles(shape, extent, TileOf(kUngroupedHopper, shape, sizes)) <
         0.95 * CountUnsplitTiles(shape, extent, TileOf(kHopper, shape, sizes));
}

AttentionKind ChooseHopper(const Gpu& gpu, const AttentionShape& shape,
                           const AttentionExtent& extent, const TileSizes& sizes, int64_t rows) {
  const TileSizes* small = SizesOf(kShortHopper, gpu, shape);
  if (small != nullptr) {
    const auto tiles_of = [&](AttentionKind kind, const TileSizes& own) {
      return CountUnsplitTiles(shape, extent, TileOf(kind, shape, own));
    };
    const bool one_wave = tiles_of(kShortHopper, *small) <= small->blocks * gpu.multiprocessors;
    const bool two_waves = tiles_of(kHopper, sizes) <= 2 * gpu.multiprocessors && rows >= 256 &&
                           small->key_size == sizes.key_size;
    if (rows <= small->rows || ((one_wave || two_waves) && extent.keys <= kMaxShortKeys))
      return kShortHopper;
  }
  AttentionKind best = kHopper;
  double least = PaddedWork(kHopper, shape, extent, sizes);
  const auto consider = [&](AttentionKind kind, const TileSizes& own, double factor) {
    const double work = factor * PaddedWork(kind, shape, extent, own);
    if (work < least) std::tie(best, least) = std::pair(kind, work);
  };
  // Pairs read L2 half as often, and whole rows load and store a little faster.
  if (GroupsOverflow(shape, extent, sizes)) consider(kUngroupedHopper, sizes, 0.97);
  if (rows > sizes.rows && gpu.multiprocessors > 1) {
    consider(kPairedHopper, sizes, 0.96);
    consider(kGroupedPairHopper, sizes, 0.98);
  }
  // Small tiles load the keys more often.
  if (small != nullptr) consider(kShortHopper, *small, 1.35 * ShortHopperSlowdown(shape));
  return best;
}

AttentionKind PredictFastest(const Gpu& gpu, const AttentionShape& shape,
                             const AttentionExtent& extent, const TileSizes& sizes, int64_t rows) {
  AttentionKind fastest = kHopper;
  double least = INFINITY;
  const auto consider = [&](AttentionKind kind) {
    const double seconds = PredictSeconds(shape, TraitsOf(kind, gpu, shape), extent);
    if (seconds < least) std::tie(fastest, least) = std::pair(kind, seconds);
  };
  const bool takes_short = SizesOf(kShortHopper, gpu, shape) != nullptr;
  if (takes_short) consider(kShortHopper);
  if (!takes_short || rows > AttentionPace::kGroupRows) consider(kHopper);
  if (GroupsOverflow(shape, extent, sizes)) consider(kUngroupedHopper);
  if (rows > sizes.rows && gpu.multiprocessors > 1) {
    consider(kPairedHopper);
    if (TileOf(kGroupedPairHopper, shape, sizes).heads != TileOf(kPairedHopper, shape, sizes).heads)
      consider(kGroupedPairHopper);
  }
  // Decode tiles that read the same keys pay only while they are few.
  const bool few = rows <= int64_t{4} * kDecodeTileRows &&
                   CountUnsplitTiles(shape, extent, DecodeTile(shape)) <= gpu.multiprocessors;
  if (DecodeTakes(shape) && !IsForTma(shape, extent) && (rows <= kDecodeTileRows || few))
    consider(kDecode);
  return fastest;
}

}  // namespace

bool DecodeTakesCodes(const AttentionShape& shape) {
  return shape.dtype != DType::kFloat32 && DecodeTakes(Expanded(shape));
}

AttentionKind ChooseAttention(const Gpu& gpu, const AttentionShape& shape,
                              const AttentionExtent& extent) {
  const int64_t rows = int64_t{extent.queries} * shape.group_size();
  if (shape.format.has_codes()) {
    const bool decodes = DecodeTakesCodes(shape) && rows <= kMaxCodedDecodeTiles * kDecodeTileRows;
    return decodes ? kDecode : ChooseAttention(gpu, Expanded(shape), extent);
  }
  if (const TileSizes* sizes = gpu.capability == 90 ? FindSizes(kHopperSizes, shape) : nullptr) {
    if (DecodeTakes(shape) && HasFewKeys(gpu, shape, extent)) return kFewKeys;
    if (DecodeTakes(shape) && IsSmall(gpu, shape, extent)) return kDecode;
    const double tiles = CountUnsplitTiles(shape, extent, TileOf(kHopper, shape, *sizes));
    // Steps that can share a decode tile keep to rules that send forks to one kernel.
    if (extent.keys > kMaxUnsplitKeys && rows > kDecodeTileRows / 2 &&
        tiles <= kMaxPredictedWaves * gpu.multiprocessors) {
      return PredictFastest(gpu, shape, extent, *sizes, rows);
    }
    const bool decodes = DecodeTakes(shape) && PrefersDecode(gpu, shape, extent, rows);
    return decodes ? kDecode : ChooseHopper(gpu, shape, extent, *sizes, rows);
  }
  // Each of its tiles reads the keys anew, and L2 keeps up with about four.
  const bool few_rows = extent.keys >= kMinDecodeKeys && rows <= int64_t{4} * kDecodeTileRows;
  if (DecodeTakes(shape) && (extent.queries <= 1 || few_rows)) return kDecode;
  return FindAmpereSizes(shape) != nullptr ? kAmpere : kGeneral;
}

}  // namespace attnd::cuda
