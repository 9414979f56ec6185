// Chooses a request's attention kernel. The constants fit an H100's times on 170 shapes.
#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/tile_sizes.h"

namespace attnd::cuda {
namespace {

using enum AttentionKind;

// With fewer keys and several queries, most of a decode block's warps would have nothing to do.
constexpr int32_t kMinDecodeKeys = 512;
// Up to here a kernel's start matters more than its speed, and smaller blocks start sooner.
constexpr int32_t kMaxShortKeys = 1024;
// TMA is slow for heads up to this size.
constexpr int32_t kMaxSlowTmaSize = 48;
// TMA reads long contexts a few percent faster than the decode kernel. Steps under this size gain
// more from sharing a launch with each other, whatever their lengths.
constexpr double kMinTmaStepBytes = 256 << 20;
// Each decode tile reads the codes anew. Past so many, it is quicker to decode them once.
constexpr int64_t kMaxCodedDecodeTiles = 8;

double CountTiles(const AttentionShape& shape, const AttentionExtent& extent, TileShape tile) {
  const int32_t head_tiles = shape.q_heads / tile.heads;
  return head_tiles * extent.QueryTiles(tile.queries);
}

// The work of one block of each tile, the padding of its rows, keys and heads included.
double PaddedWork(const AttentionShape& shape, const AttentionExtent& extent,
                  const TileSizes& sizes, TileShape tile) {
  const double mean_keys = extent.total_scores / extent.total_queries;
  double keys = mean_keys == extent.keys ? std::ceil(mean_keys / sizes.keys) * sizes.keys
                                         : mean_keys + sizes.keys / 2.0;
  // A tile walks the keys that any of its queries sees.
  if (extent.keys >= 256) keys += tile.queries / 2.0;
  // Starting and storing a tile take about one more step, and the softmax as long as 64 columns.
  return CountTiles(shape, extent, tile) * sizes.rows * (keys + sizes.keys) * (sizes.key_size + 64);
}

// The decode kernel starts and ends soonest. That outweighs reading the keys for every 16 rows, if
// it can work on all pages at once.
bool IsSmallStep(const Gpu& gpu, const AttentionShape& shape, const AttentionExtent& extent) {
  const double tiles = CountTiles(shape, extent, DecodeTile(shape));
  return extent.queries <= 1 && tiles * CeilDiv<int64_t>(extent.keys, kPageTokens) <=
                                    gpu.multiprocessors * DecodeBlocks(false, shape.key_size);
}

AttentionKind ChooseHopper(const Gpu& gpu, const AttentionShape& shape,
                           const AttentionExtent& extent, const TileSizes& sizes, int64_t rows) {
  const TileShape tile = PackHeads(shape, sizes.rows);
  const double work = PaddedWork(shape, extent, sizes, tile);
  if (const TileSizes* small = FindSizes(kShortHopperSizes, shape)) {
    const bool two_waves = CountTiles(shape, extent, tile) <= 2 * gpu.multiprocessors &&
                           extent.keys <= kMaxShortKeys && rows >= 256 &&
                           small->key_size == sizes.key_size;
    // Small tiles load the keys more often.
    const double factor = shape.key_size <= kMaxSlowTmaSize ? 1.8 : 1.45;
    const double small_work = PaddedWork(shape, extent, *small, PackHeads(shape, small->rows));
    if (rows <= small->rows || two_waves || factor * small_work < work) {
      return kShortHopper;
    }
  }
  const double pair_work = 2 * PaddedWork(shape, extent, sizes, PackHeadsInPair(shape, sizes.rows));
  return 0.96 * pair_work < work && gpu.multiprocessors > 1 ? kPairedHopper : kHopper;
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
  const bool may_decode =
      DecodeTakes(shape) && (extent.queries <= 1 || extent.keys >= kMinDecodeKeys);
  if (const TileSizes* sizes = gpu.capability == 90 ? FindSizes(kHopperSizes, shape) : nullptr) {
    const double bytes = extent.total_keys * shape.kv_heads * shape.page().token_bytes();
    const bool gains_from_tma =
        bytes > kMinTmaStepBytes && extent.keys > kMaxShortKeys && shape.key_size > kMaxSlowTmaSize;
    const bool fits_tiles = rows <= kDecodeTileRows || IsSmallStep(gpu, shape, extent);
    const bool decodes = may_decode && fits_tiles && !gains_from_tma;
    return decodes ? kDecode : ChooseHopper(gpu, shape, extent, *sizes, rows);
  }
  // Each of its tiles reads the keys anew, and L2 keeps up with about four.
  if (may_decode && (extent.queries <= 1 || rows <= int64_t{4} * kDecodeTileRows)) return kDecode;
  return FindAmpereSizes(shape) != nullptr ? kAmpere : kGeneral;
}

}  // namespace attnd::cuda
