// Classifies the tiles of masks, so that the attention kernels skip those that are hidden whole and
// do not read those that change nothing.
//
// A block takes one query tile and 32 key tiles, with 8 lanes to each. Bool and additive masks
// differ only in which bits mean "hidden" and which "unchanged". A warp stops once it has seen both
// something visible and something changed, so a dense bias is hardly read at all.
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/mask_grid.h"

namespace attnd::cuda {
namespace {

constexpr int kLanesPerTile = 8;
constexpr int kThreads = MaskClasses::kTiles * kLanesPerTile;
constexpr int kPieceBits = 128;
// Rows that a lane reads before it looks at any.
constexpr int kDepth = 4;

// What some lanes have seen of their key tile.
class Survey {
 public:
  __device__ explicit Survey(DType dtype) : unchanged_(dtype == DType::kBool ? ~0U : 0) {
    if (dtype == DType::kFloat32) hidden_ = 0xff800000U;
    if (dtype == DType::kBFloat16) hidden_ = 0xff80ff80U;
    if (dtype == DType::kFloat16) hidden_ = 0xfc00fc00U;
  }

  // Only bits [begin, end) of the piece belong to the tile.
  __device__ __forceinline__ void Add(uint4 piece, int begin, int end) {
    const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto below = [&](int bit) { return __funnelshift_lc(~0U, 0, max(bit - 32 * i, 0)); };
      const uint32_t own = below(end) & ~below(begin);
      visible_ |= (words[i] ^ hidden_) & own;
      masked_ |= (words[i] ^ unchanged_) & own;
    }
  }

  // A bit for each of the warp's key tiles.
  __device__ uint32_t Visible() const { return ByTile(visible_); }
  __device__ uint32_t Masked() const { return ByTile(masked_); }

 private:
  __device__ static uint32_t ByTile(uint32_t seen) {
    return __reduce_or_sync(kAllLanes, seen != 0 ? 1U << Lane() / kLanesPerTile : 0);
  }

  uint32_t hidden_ = 0;
  uint32_t unchanged_;
  uint32_t visible_ = 0;
  uint32_t masked_ = 0;
};

__global__ void __launch_bounds__(kThreads)
    ClassifyMasks(const __grid_constant__ AttentionBatch batch, TileShape shape, int32_t keys) {
  static_assert(kThreads >= TileWork::kMaxRows);
  __shared__ const uint4* row_starts[kThreads];
  __shared__ MaskClasses classes;
  AllowDependentLaunch();
  const AttentionTile tile = batch.tiles[blockIdx.x];
  const AttentionSequence& sequence = batch.sequences[tile.sequence];
  const Mask& mask = sequence.mask;
  const int thread = static_cast<int>(threadIdx.x);

  const bool one_row = mask.row_stride == 0;
  const int queries =
      one_row ? sequence.q_len : min(shape.queries, sequence.q_len - tile.first_query);
  const int heads = min(shape.heads, mask.heads);
  const int rows = one_row ? heads : queries * heads;
  if (thread < rows) {
    const int64_t start = mask.RowStart(sequence.mask_batch, tile.first_head + thread % heads,
                                        tile.first_query + thread / heads);
    row_starts[thread] = reinterpret_cast<const uint4*>(static_cast<const std::byte*>(mask.data) +
                                                        ByteCount(mask.dtype, start));
  }
  if (thread == 0) classes = {0, 0};
  __syncthreads();

  const KeyRange window = sequence.Window(tile.first_query, tile.first_query + queries - 1);
  const int64_t key = (int64_t{tile.split} * MaskClasses::kTiles + thread / kLanesPerTile) * keys;
  const bool wanted = key < window.end && key + keys > window.begin;
  const int element_bits = BitsPerElement(mask.dtype);
  const int64_t first_piece = key * element_bits / kPieceBits;
  const auto begin = static_cast<int>(key * element_bits % kPieceBits);
  const int end =
      wanted ? begin + min(keys, sequence.kv_len - static_cast<int>(key)) * element_bits : 0;
  // A tile's lanes go along its rows, or down them where a row is only a piece or two.
  const int across = mask.dtype == DType::kBool ? 1 : kLanesPerTile;
  const int down = kLanesPerTile / across;
  const int lane = thread % kLanesPerTile;

  Survey survey(mask.dtype);
  const uint32_t asked = __reduce_or_sync(kAllLanes, wanted ? 1U << Lane() / kLanesPerTile : 0);
  const int max_bits = __reduce_max_sync(kAllLanes, end);
  bool decided = false;
  for (int row = 0; !decided && row < rows; row += kDepth * down) {
    for (int first = 0; !decided && first * kPieceBits < max_bits; first += across) {
      const int piece = first + lane % across;
      uint4 pieces[kDepth] = {};
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const uint4* start = row_starts[min(row + i * down + lane / across, rows - 1)];
        if (piece * kPieceBits < end) pieces[i] = __ldg(start + first_piece + piece);
      }
      for (const uint4& bits : pieces) {
        survey.Add(bits, begin - piece * kPieceBits, end - piece * kPieceBits);
      }
      decided = (survey.Visible() & survey.Masked()) == asked;
    }
  }

  const uint32_t visible = survey.Visible();
  const uint32_t masked = survey.Masked();
  if (Lane() == 0) {
    atomicOr(&classes.visible, visible << thread / kLanesPerTile);
    atomicOr(&classes.masked, masked << thread / kLanesPerTile);
  }
  __syncthreads();
  if (thread == 0) {
    const MaskGrid grid = MaskGrid::Of(sequence, shape, keys);
    sequence.mask_classes[grid.Start(shape, tile.first_query, tile.first_head) + tile.split] =
        classes;
  }
}

}  // namespace

cudaError_t LaunchClassifyMasks(const AttentionBatch& batch, TileShape tile, int32_t keys,
                                cudaStream_t stream) {
  ClassifyMasks<<<batch.tile_count, kThreads, 0, stream>>>(batch, tile, keys);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
