// Classifies the tiles of masks, so that the attention kernels skip those that are hidden whole and
// do not read those that change nothing.
//
// A block takes one query tile and up to 32 key tiles, with 8 lanes to each. Bool and additive
// masks differ only in which bits mean "hidden" and which "unchanged". A warp stops once it has
// seen something visible, something changed and something that is not faint, so a dense bias is
// hardly read at all.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/prefetch_tables.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/l2_cache.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/mask_grid.h"

namespace attnd::cuda {
namespace {

constexpr int kLanesPerTile = 8;
constexpr int kMaxThreads = MaskClasses::kTiles * kLanesPerTile;
constexpr int kPieceBits = 128;
// Rows that a lane reads before it looks at any. In a bool mask, a tile's lanes then cover 64.
constexpr int kDepth = 8;

// What some lanes have seen of their key tile.
class Survey {
 public:
  __device__ Survey(DType dtype, bool seeks_faint)
      : dtype_(dtype), seeks_faint_(seeks_faint), unchanged_(dtype == DType::kBool ? ~0U : 0) {
    if (dtype == DType::kFloat32) hidden_ = 0xff800000U;
    if (dtype == DType::kBFloat16) hidden_ = 0xff80ff80U;
    if (dtype == DType::kFloat16) hidden_ = 0xfc00fc00U;
  }

  // The same piece of several rows. Only its bits [begin, end) belong to the tile.
  __device__ __forceinline__ void Add(const uint4 (&pieces)[kDepth], int begin, int end) {
    // Each word's rows are combined first, so that only the result has to be cut to those bits.
    const auto for_words = [&](auto combine, auto use) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto below = [&](int bit) { return __funnelshift_lc(~0U, 0, max(bit - 32 * i, 0)); };
        const auto word = [&](uint4 piece) { return (&piece.x)[i]; };
        uint32_t all = word(pieces[0]);
#pragma unroll
        for (int row = 1; row < kDepth; ++row) all = combine(all, word(pieces[row]));
        use(all, below(end) & ~below(begin));
      }
    };
    const auto compare = [&](uint32_t word, uint32_t own) {
      visible_ |= (word ^ hidden_) & own;
      masked_ |= (word ^ unchanged_) & own;
    };
    for_words([](uint32_t a, uint32_t b) { return a | b; }, compare);
    for_words([](uint32_t a, uint32_t b) { return a & b; }, compare);
    if (!seeks_faint_) return;
    const auto bound = [&](auto lower, auto higher) {
      for_words(lower, [&](auto word, auto own) { min_bits_ = lower(min_bits_, word | ~own); });
      for_words(higher, [&](auto word, auto own) { max_bits_ = higher(max_bits_, word & own); });
    };
    if (dtype_ == DType::kFloat32) {
      bound([](auto a, auto b) { return min(a, b); }, [](auto a, auto b) { return max(a, b); });
    } else {
      bound([](auto a, auto b) { return __vminu2(a, b); },
            [](auto a, auto b) { return __vmaxu2(a, b); });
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

// Run by a warp, each of whose groups of lanes has the tile at `key`, and bit `index` of `classes`.
__device__ __forceinline__ void ClassifyTiles(const AttentionSequence& sequence,
                                              const KeyRange& window,
                                              const uint4* const* row_starts, int rows, int64_t key,
                                              int keys, int index, MaskClasses& classes) {
  const DType dtype = sequence.mask.dtype;
  const bool wanted = key < window.end && key + keys > window.begin;
  const uint32_t asked = __reduce_or_sync(kAllLanes, wanted ? 1U << Lane() / kLanesPerTile : 0);
  if (asked == 0) return;
  const int element_bits = BitsPerElement(dtype);
  const int64_t first_piece = key * element_bits / kPieceBits;
  const auto begin = static_cast<int>(key * element_bits % kPieceBits);
  const int end =
      wanted ? begin + min(keys, sequence.kv_len - static_cast<int>(key)) * element_bits : 0;
  // A tile's lanes go along its rows, or down them where a row is only a piece or two.
  const bool bits = dtype == DType::kBool;
  const int across = bits ? 1 : kLanesPerTile;
  const int down = bits ? kLanesPerTile : 1;
  const int lane = Lane() % kLanesPerTile;

  Survey survey(dtype, sequence.input_bounds != nullptr);
  const int max_bits = __reduce_max_sync(kAllLanes, end);
  bool decided = false;
  for (int row = 0; !decided && row < rows; row += kDepth * down) {
    for (int first = 0; !decided && first * kPieceBits < max_bits; first += across) {
      const int piece = first + (bits ? 0 : lane);
      uint4 pieces[kDepth] = {};
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const uint4* start = row_starts[min(row + i * down + (bits ? lane : 0), rows - 1)];
        if (piece * kPieceBits < end) pieces[i] = __ldg(start + first_piece + piece);
      }
      survey.Add(pieces, begin - piece * kPieceBits, end - piece * kPieceBits);
      decided = (survey.Visible() & survey.Masked() & survey.NotFaint()) == asked;
    }
  }

  const uint32_t visible = survey.Visible();
  const uint32_t masked = survey.Masked();
  const uint32_t faint = visible & ~survey.NotFaint();
  const bool in_faint = (faint >> Lane() / kLanesPerTile & 1) != 0;
  const uint32_t highest = __reduce_min_sync(kAllLanes, in_faint ? survey.Highest() : UINT32_MAX);
  if (Lane() != 0) return;
  atomicOr(&classes.faint, faint << index);
  atomicMin(&classes.highest_faint, highest);
  atomicOr(&classes.visible, visible << index);
  atomicOr(&classes.masked, masked << index);
}

__global__ void __launch_bounds__(kMaxThreads, 2)
    ClassifyMasks(const __grid_constant__ AttentionBatch batch, TileShape shape, int32_t keys) {
  __shared__ const uint4* row_starts[TileWork::kMaxRows];
  __shared__ MaskClasses classes;
  __shared__ MaskClasses* result;
  // As bytes, since a shared variable can have no initializers.
  alignas(KeyRange) __shared__ std::byte window_bytes[sizeof(KeyRange)];
  alignas(AttentionSequence) __shared__ std::byte sequence_bytes[sizeof(AttentionSequence)];
  auto& window = reinterpret_cast<KeyRange&>(window_bytes);
  auto& sequence = reinterpret_cast<AttentionSequence&>(sequence_bytes);
  AllowDependentLaunch();
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  if (thread == kWarpSize) PrefetchInBulk(batch.mask_bits, batch.mask_pieces, kRowAlignment);
  const AttentionTile tile = batch.tiles[blockIdx.x];
  if (thread >= threads - kWarpSize) PrefetchTables(batch);
  if (thread == 0) {
    StartCopyOf(sequence, batch.sequences[tile.sequence]);
    classes = {0, 0, 0, UINT32_MAX};
    AwaitOwnCopies();
  }
  __syncthreads();

  const Mask& mask = sequence.mask;
  const bool one_row = mask.row_stride == 0;
  const int queries =
      one_row ? sequence.q_len : min(shape.queries, sequence.q_len - tile.first_query);
  const int heads = min(shape.heads, mask.heads);
  const int rows = one_row ? heads : queries * heads;
#pragma unroll 1
  for (int row = thread; row < rows; row += threads) {
    const int64_t start = mask.RowStart(sequence.mask_batch, tile.first_head + row % heads,
                                        tile.first_query + row / heads);
    row_starts[row] = reinterpret_cast<const uint4*>(static_cast<const std::byte*>(mask.data) +
                                                     ByteCount(mask.dtype, start));
  }
  // The last warp has the fewest rows, and so the time for this.
  if (thread == threads - 1) {
    window = sequence.Window(tile.first_query, tile.first_query + queries - 1);
    result = MaskGrid::Find(sequence, shape, keys, tile) + tile.split;
    if (sequence.input_bounds != nullptr && (tile.first_query | tile.first_head | tile.split) == 0)
      *sequence.input_bounds = {};
  }
  __syncthreads();

#pragma unroll 1
  for (int index = thread / kLanesPerTile; index < MaskClasses::kTiles;
       index += threads / kLanesPerTile) {
    const int64_t key = (int64_t{tile.split} * MaskClasses::kTiles + index) * keys;
    ClassifyTiles(sequence, window, row_starts, rows, key, keys, index, classes);
  }
  __syncthreads();

  bool loud_rows = true;
  if (classes.faint != 0) [[unlikely]] {
    for (int row = thread; loud_rows && row < rows; row += threads) {
      const int query = tile.first_query + row / heads;
      loud_rows = HasLoudValue(sequence, row_starts[row], query, one_row ? queries - 1 : query);
    }
    loud_rows = __syncthreads_and(loud_rows ? 1 : 0) != 0;
  }
  if (thread != 0) return;
  if (!loud_rows) classes.faint = 0;
  *result = classes;
}

}  // namespace

cudaError_t LaunchClassifyMasks(const AttentionBatch& batch, TileShape tile, int32_t keys,
                                cudaStream_t stream) {
  // With few keys, smaller blocks let more start at once.
  const int tiles = std::clamp(CeilDiv(batch.max_keys, keys), 1, MaskClasses::kTiles);
  const int threads = RoundUp(tiles * kLanesPerTile, 2 * kWarpSize);
  ClassifyMasks<<<batch.tile_count, threads, 0, stream>>>(batch, tile, keys);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
