// Classifies the tiles of masks, so that the attention kernels skip those that are hidden whole and
// do not read those that change nothing.
//
// A block takes one query tile and 32 key tiles, with 8 lanes to each. Bool and additive masks
// differ only in which bits mean "hidden" and which "unchanged". A warp stops once it has seen
// something visible, something changed and something that is not faint, so a dense bias is hardly
// read at all.
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/prefetch_tables.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/elements.cuh"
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
  __device__ Survey(DType dtype, bool seeks_faint)
      : dtype_(dtype), seeks_faint_(seeks_faint), unchanged_(dtype == DType::kBool ? ~0U : 0) {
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
      if (!seeks_faint_) continue;
      const bool floats = dtype_ == DType::kFloat32;
      min_bits_ = floats ? min(min_bits_, words[i] | ~own) : __vminu2(min_bits_, words[i] | ~own);
      max_bits_ = floats ? max(max_bits_, words[i] & own) : __vmaxu2(max_bits_, words[i] & own);
    }
  }

  // A bit for each of the warp's key tiles.
  __device__ uint32_t Visible() const { return ByTile(visible_); }
  __device__ uint32_t Masked() const { return ByTile(masked_); }
  __device__ uint32_t NotFaint() const {
    if (!seeks_faint_) return ByTile(1);
    const uint32_t nan =
        dtype_ == DType::kFloat32 ? max_bits_ > hidden_ : __vcmpgtu2(max_bits_, hidden_);
    return ByTile(nan | (Highest() < __float_as_uint(MaskClasses::kMaxFaint) ? 1 : 0));
  }

  // If all of this lane's values are negative, the highest of them as a float's bits.
  __device__ uint32_t Highest() const {
    if (dtype_ == DType::kFloat32 || min_bits_ == UINT32_MAX) return min_bits_;
    return __float_as_uint(UnpackPair(dtype_, min(min_bits_ >> 16, min_bits_ & 0xffffU)).x);
  }

 private:
  __device__ static uint32_t ByTile(uint32_t seen) {
    return __reduce_or_sync(kAllLanes, seen != 0 ? 1U << Lane() / kLanesPerTile : 0);
  }

  DType dtype_;
  bool seeks_faint_;
  uint32_t hidden_ = 0;
  uint32_t unchanged_;
  uint32_t visible_ = 0;
  uint32_t masked_ = 0;
  uint32_t min_bits_ = UINT32_MAX;
  uint32_t max_bits_ = 0;
};

// Whether a mask's row has a loud value that all of queries [first, last] see. It looks only at the
// ends of their window and at their own position.
__device__ bool HasLoudValue(const AttentionSequence& sequence, const void* row, int first,
                             int last) {
  const int begin = sequence.Window(last).begin;
  const int end = sequence.Window(first).end;
  const auto is_loud = [&](int key) {
    return LoadOne(sequence.mask.dtype, row, min(max(key, begin), end - 1)) >=
           MaskClasses::kMinLoud;
  };
  return begin < end && (is_loud(sequence.NearestKey(first)) || is_loud(begin) || is_loud(end));
}

__global__ void __launch_bounds__(kThreads, 4)
    ClassifyMasks(const __grid_constant__ AttentionBatch batch, TileShape shape, int32_t keys) {
  __shared__ const uint4* row_starts[TileWork::kMaxRows];
  __shared__ MaskClasses classes;
  AllowDependentLaunch();
  const int thread = static_cast<int>(threadIdx.x);
  if (thread < kWarpSize) PrefetchTables(batch);
  const AttentionTile tile = batch.tiles[blockIdx.x];
  const AttentionSequence& sequence = batch.sequences[tile.sequence];
  const Mask& mask = sequence.mask;

  const bool one_row = mask.row_stride == 0;
  const int queries =
      one_row ? sequence.q_len : min(shape.queries, sequence.q_len - tile.first_query);
  const int heads = min(shape.heads, mask.heads);
  const int rows = one_row ? heads : queries * heads;
  const bool bounded = sequence.input_bounds != nullptr;
  for (int row = thread; row < rows; row += kThreads) {
    const int64_t start = mask.RowStart(sequence.mask_batch, tile.first_head + row % heads,
                                        tile.first_query + row / heads);
    row_starts[row] = reinterpret_cast<const uint4*>(static_cast<const std::byte*>(mask.data) +
                                                     ByteCount(mask.dtype, start));
  }
  if (thread == 0) classes = {0, 0, 0, UINT32_MAX};
  if (bounded && thread == 0 && (tile.first_query | tile.first_head | tile.split) == 0)
    *sequence.input_bounds = {};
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

  Survey survey(mask.dtype, bounded);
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
#pragma unroll
      for (const uint4& bits : pieces) {
        survey.Add(bits, begin - piece * kPieceBits, end - piece * kPieceBits);
      }
      decided = (survey.Visible() & survey.Masked() & survey.NotFaint()) == asked;
    }
  }

  const uint32_t visible = survey.Visible();
  const uint32_t masked = survey.Masked();
  const uint32_t faint = visible & ~survey.NotFaint();
  const bool in_faint = (faint >> Lane() / kLanesPerTile & 1) != 0;
  const uint32_t highest = __reduce_min_sync(kAllLanes, in_faint ? survey.Highest() : UINT32_MAX);
  if (Lane() == 0) {
    atomicOr(&classes.faint, faint << thread / kLanesPerTile);
    atomicMin(&classes.highest_faint, highest);
    atomicOr(&classes.visible, visible << thread / kLanesPerTile);
    atomicOr(&classes.masked, masked << thread / kLanesPerTile);
  }
  bool loud_rows = __syncthreads_or(faint != 0 ? 1 : 0) != 0;
  for (int row = thread; loud_rows && row < rows; row += kThreads) {
    const int query = tile.first_query + row / heads;
    loud_rows = HasLoudValue(sequence, row_starts[row], query, one_row ? queries - 1 : query);
  }
  if (__syncthreads_and(loud_rows ? 1 : 0) == 0 && thread == 0) classes.faint = 0;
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
