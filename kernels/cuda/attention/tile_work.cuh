// What a block needs to know about the tile it is working on. It lives in shared memory, where
// the options that a tile seldom needs take no registers.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_TILE_WORK_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_TILE_WORK_CUH_

#include <cfloat>
#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/mask_grid.h"

namespace attnd::cuda {

// One tile of keys, and what must be done to it besides the two products.
struct alignas(8) KeyStep {
  // A window or an end of the sequence hides some of its scores.
  static constexpr uint32_t kEdge = 1;
  // ScoreOptions must read a bool mask, or an additive one. Or else StagedBits or StagedBias must.
  static constexpr uint32_t kMaskBits = 2;
  static constexpr uint32_t kMaskValues = 4;
  static constexpr uint32_t kStagedBits = 8;
  static constexpr uint32_t kStagedValues = 16;
  // StagedBias must fetch the keys that follow these; or these, which follow hidden ones.
  static constexpr uint32_t kFetchesNext = 32;
  static constexpr uint32_t kFetchesOwn = 64;
  static constexpr uint32_t kCapped = 128;
  // Something may be added to the scores, which are then in their true units.
  static constexpr uint32_t kBiased = 256;
  // Some of its values may be IsPadding.
  static constexpr uint32_t kPadded = 512;
  // No step follows it, or none is listed yet.
  static constexpr uint32_t kLast = 1024;
  // It stands for the step after the last.
  static constexpr uint32_t kNone = 2048;

  int32_t key;
  uint32_t flags;

  __device__ bool Is(uint32_t flag) const { return (flags & flag) != 0; }
  __device__ bool plain() const { return !Is(~kLast); }
  __device__ bool hides() const { return Is(kEdge | kMaskBits); }
};

// A TileShape, with what saves a block two divisions before it can start.
struct TilePacking : TileShape {
  TilePacking() = default;
  TilePacking(TileShape tile, const AttentionShape& shape)
      : TileShape(tile),
        inverse_heads(CeilDiv(1 << 20, tile.heads)),
        inverse_group(CeilDiv<uint64_t>(uint64_t{1} << 63, shape.group_size())) {}

  __device__ int32_t KvHead(uint32_t head) const {
    return static_cast<int32_t>(__umul64hi(uint64_t{2} * head, inverse_group));
  }

  // Whole ones, in so many rows.
  __device__ int32_t QueriesBefore(int32_t row) const { return row * inverse_heads >> 20; }

  // 2^20 over the heads, and 2^63 over the size of a group, each rounded up.
  int32_t inverse_heads = 0;
  uint64_t inverse_group = 0;
};

struct TileWork {
  static constexpr int32_t kMaxRows = 384;

  AttentionSequence sequence;
  // This tile's row of sequence.mask_classes, or null.
  const MaskClasses* classes;
  int32_t first_query;
  int32_t first_head;
  int32_t kv_head;
  int32_t split;
  // As in TilePacking.
  int32_t heads;
  int32_t inverse_heads;
  // The rows that lie within the sequence.
  int32_t rows;
  // The key tiles to walk start at keys [first_key, end_key). There is at least one, so that a tile
  // whose rows see nothing needs no path of its own.
  int32_t first_key;
  int32_t end_key;
  // Those that start in [first_inner_key, end_inner_key) are not KeyStep::kEdge.
  int32_t first_inner_key;
  int32_t end_inner_key;
  // The first query's window before the sequence's ends cut it, or as good as that for a tile.
  KeyRange first_window;
  // What a score of 1 stands for once the options are applied.
  float unit;
  // The flags of a KeyStep with no edge, unless `classes` says that the mask leaves it alone.
  uint32_t step_flags;
  // All ones if faint tiles are skipped like hidden ones.
  uint32_t skips_faint;
  // For MaskRow: the first row's start, and the bytes from each row to the next and, on top of
  // that, from each query to the next.
  const std::byte* mask_start;
  uint32_t mask_row_step;
  uint32_t mask_query_step;

  // Fills in the rest once `sequence` is set.
  template <int kKeys>
  __device__ void Plan(const AttentionTile& tile, const TilePacking& tile_shape,
                       const AttentionShape& shape) {
    const int32_t queries = min(tile_shape.queries, sequence.q_len - tile.first_query);
    first_query = tile.first_query;
    first_head = tile.first_head;
    kv_head = tile_shape.KvHead(tile.first_head);
    heads = tile_shape.heads;
    inverse_heads = tile_shape.inverse_heads;
    rows = queries * tile_shape.heads;

    // A scale that is not positive would upset the maximum, so it is applied like a bias.
    const bool biased =
        sequence.mask.IsAdditive() || sequence.alibi_slopes != nullptr || sequence.scale <= 0;
    unit = biased ? 1 : UnbiasedUnit();

    const auto bound = [&](int64_t distance) {
      const int64_t key = sequence.Position(first_query) + distance;
      return static_cast<int32_t>(min(max(key, int64_t{-kMaxRows}), int64_t{sequence.kv_len}));
    };
    first_window = {
        sequence.window_left == kUnbounded ? -kMaxRows : bound(-sequence.window_left),
        sequence.window_right == kUnbounded ? sequence.kv_len : bound(sequence.window_right + 1LL)};
    const auto kept = [&](int32_t key) {
      return min(max(key, sequence.first_kept), sequence.kv_len);
    };
    first_key =
        static_cast<int32_t>(static_cast<uint32_t>(kept(first_window.begin)) / kKeys * kKeys);
    end_key = max(kept(first_window.end + queries - 1), first_key + 1);
    first_inner_key = kept(first_window.begin + queries - 1);
    end_inner_key = kept(first_window.end) - kKeys + 1;

    const auto flag_if = [](bool holds, uint32_t flag) { return holds ? flag : 0; };
    step_flags = flag_if(biased, KeyStep::kBiased) |
                 flag_if(sequence.softcap != 0, KeyStep::kCapped) |
                 flag_if(sequence.mask.IsBool(), KeyStep::kMaskBits) |
                 flag_if(sequence.mask.IsAdditive(), KeyStep::kMaskValues) |
                 flag_if(sequence.mask.DependsOnColumnOnly(), KeyStep::kPadded);
    classes = nullptr;
    if (sequence.mask_classes != nullptr) [[unlikely]] {
      classes = MaskGrid::Find(sequence, tile_shape, kKeys, tile);
      skips_faint = FaintTilesWeighNothing(shape.key_size) ? ~0U : 0;
    }

    split = tile.split;
    if (sequence.split_keys == 0) return;
    const KeyRange keys = sequence.InSplit({0, sequence.kv_len}, split);
    first_key = first_key < keys.end ? max(first_key, keys.begin) : keys.begin;
    end_key = max(min(end_key, keys.end), first_key + 1);
  }

  // After Plan, keeps `count` rows from `first`, a multiple of `heads`. They still walk the whole
  // tile's keys, so their bits are the same. There may be none.
  __device__ void RestrictToRows(int32_t first, int32_t count) {
    const int32_t skipped = first * inverse_heads >> 20;
    first_query += skipped;
    first_window = {first_window.begin + skipped, first_window.end + skipped};
    rows = min(max(rows - first, 0), count);
  }

  // Makes MaskRow usable, unless the mask's rows are not evenly spaced or are too far apart.
  __device__ bool FindMaskRows() {
    const Mask& mask = sequence.mask;
    const int64_t head_bytes = mask.heads == 1 ? 0 : ByteCount(mask.dtype, mask.head_stride);
    const int64_t query_bytes = ByteCount(mask.dtype, mask.row_stride);
    const bool wraps = mask.heads > 1 && first_head + heads > mask.heads;
    if (mask.column_stride == 0 || rows == 0 || wraps ||
        (heads - 1) * head_bytes + kMaxRows * query_bytes > UINT32_MAX) {
      return false;
    }
    mask_start = static_cast<const std::byte*>(mask.data) +
                 ByteCount(mask.dtype, mask.RowStart(sequence.mask_batch, first_head, first_query));
    mask_row_step = static_cast<uint32_t>(head_bytes);
    mask_query_step = static_cast<uint32_t>(query_bytes - heads * head_bytes);
    return true;
  }

  __device__ bool FaintTilesWeighNothing(int32_t key_size) const {
    if (sequence.input_bounds == nullptr) return false;
    const InputBounds bounds = *sequence.input_bounds;
    const float max_score = __uint_as_float(bounds.q) * __uint_as_float(bounds.k) *
                            static_cast<float>(key_size) * fabsf(sequence.scale);
    // A score this far under another has weight 0. The third max_score allows for rounding.
    constexpr float kUnderflow = 256;
    return isfinite(__uint_as_float(bounds.v)) &&
           __uint_as_float(bounds.highest_faint) + 3 * max_score + kUnderflow <
               MaskClasses::kMinLoud;
  }

  __device__ uint32_t Walked(uint32_t word) const {
    return classes[word].visible & ~(classes[word].faint & skips_faint);
  }

  // The first key tile from `key` that the mask does not hide whole, or one at or past end_key.
  template <int kKeys>
  __device__ __forceinline__ int32_t SkipHidden(int32_t key) const {
    if (classes == nullptr) return key;
    while (key < end_key) {
      const uint32_t tile = static_cast<uint32_t>(key) / kKeys;
      const uint32_t bit = tile % MaskClasses::kTiles;
      const uint32_t ahead = Walked(tile / MaskClasses::kTiles) >> bit;
      if (ahead != 0) return key + (__ffs(static_cast<int>(ahead)) - 1) * kKeys;
      key += static_cast<int32_t>(MaskClasses::kTiles - bit) * kKeys;
    }
    return key;
  }

  template <int kKeys>
  __device__ __forceinline__ bool IsVisible(int32_t key) const {
    if (key >= end_key) return false;
    const uint32_t tile = static_cast<uint32_t>(key) / kKeys;
    return classes == nullptr ||
           (Walked(tile / MaskClasses::kTiles) >> tile % MaskClasses::kTiles & 1) != 0;
  }

  template <int kKeys>
  __device__ __forceinline__ int32_t FirstVisible() const {
    const int32_t key = SkipHidden<kKeys>(first_key);
    return key < end_key ? key : first_key;
  }

  // Whether the mask, if there is one, has to be read for a key tile.
  template <int kKeys>
  __device__ __forceinline__ bool IsMasked(int32_t key) const {
    const uint32_t tile = static_cast<uint32_t>(key) / kKeys;
    return classes == nullptr ||
           (classes[tile / MaskClasses::kTiles].masked >> tile % MaskClasses::kTiles & 1) != 0;
  }

  // Its kLast is left for the caller to set. With kZerosPastEnd, the loader sees to those keys.
  template <int kKeys, bool kZerosPastEnd = false>
  __device__ __forceinline__ KeyStep StepAt(int32_t key) const {
    uint32_t flags = step_flags;
    if (!IsMasked<kKeys>(key)) flags &= KeyStep::kCapped | KeyStep::kBiased;
    if (key < first_inner_key || key >= end_inner_key) {
      flags |= KeyStep::kEdge;
      if (key < sequence.first_kept || (!kZerosPastEnd && key > sequence.kv_len - kKeys))
        flags |= KeyStep::kPadded;
    }
    return {key, flags};
  }

  __device__ float UnbiasedUnit() const {
    return sequence.softcap != 0 ? sequence.softcap : sequence.scale;
  }

  __device__ int32_t queries() const { return rows * inverse_heads >> 20; }
  // Rows past the sequence's end stand in for its last row, which keeps their reads in bounds.
  __device__ int32_t Query(int row) const { return first_query + QueriesBefore(row); }
  __device__ int32_t Head(int row) const {
    return first_head + min(row, rows - 1) - QueriesBefore(row) * heads;
  }
  __device__ int32_t QueriesBefore(int row) const {
    return min(row, rows - 1) * inverse_heads >> 20;
  }
  // sequence.Window(Query(row)) in a few instructions, but if empty, it may end before it begins.
  __device__ KeyRange Window(int row) const {
    const int32_t further = QueriesBefore(row);
    return {max(first_window.begin + further, sequence.first_kept),
            min(first_window.end + further, sequence.kv_len)};
  }
  __device__ const std::byte* MaskRow(int row) const {
    return mask_start + (min(row, rows - 1) * mask_row_step + QueriesBefore(row) * mask_query_step);
  }
  __device__ AttentionTile RowAsTile(int row) const { return {0, Query(row), Head(row), split}; }
  // In q, out and lse.
  __device__ int64_t RowIndex(const AttentionBatch& batch, int row) const {
    return int64_t{sequence.q_row + Query(row)} * batch.shape.q_heads + Head(row);
  }
  // A row's head of q, when heads are `bytes` apart.
  __device__ const std::byte* QueryRow(const AttentionBatch& batch, int row, int bytes) const {
    return static_cast<const std::byte*>(batch.q) + RowIndex(batch, row) * bytes;
  }
  // Starts copying the queries into a WarpTile.
  template <DType kDType, int kThreads>
  __device__ __forceinline__ void LoadQueries(const AttentionBatch& batch, auto& tile,
                                              int thread) const {
    const int bytes = HeadBytes(kDType, batch.shape.key_size);
    tile.template Load<kThreads>(
        thread, bytes, [&](int row) { return row < rows; },
        [&](int row) { return QueryRow(batch, row, bytes); });
  }
};

// The options that differ from row to row and are slow to work out.
struct RowOptions {
  const std::byte* mask_row;
  // Never 0, so that -inf times it is still -inf.
  float mask_slope;
  float alibi_slope;

  __device__ static RowOptions For(const TileWork& work, int row, int32_t q_heads) {
    const AttentionSequence& sequence = work.sequence;
    const Mask& mask = sequence.mask;
    const int32_t head = work.Head(row);
    const int64_t start = mask.RowStart(sequence.mask_batch, head, work.Query(row));
    return {static_cast<const std::byte*>(mask.data) + ByteCount(mask.dtype, start),
            fmaxf(MaskSlope(sequence.max_bias, head, q_heads), FLT_TRUE_MIN),
            sequence.alibi_slopes != nullptr ? sequence.alibi_slopes[head] : 0};
  }
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_TILE_WORK_CUH_
