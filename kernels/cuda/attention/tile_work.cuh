// What a block needs to know about the tile it is working on. It lives in shared memory, where
// the options that a tile seldom needs take no registers.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_TILE_WORK_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_TILE_WORK_CUH_

#include <cfloat>
#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"

namespace attnd::cuda {

struct TileWork {
  AttentionSequence sequence;
  int32_t first_query;
  int32_t first_head;
  int32_t split;
  // The heads in a tile, and 2^16 over that, rounded up.
  int32_t heads;
  int32_t inverse_heads;
  // The rows that lie within the sequence. 0 says that no tiles are left.
  int32_t rows;
  // The key tiles to walk start at keys [first_key, end_key). There is at least one, so that a tile
  // whose rows see nothing needs no path of its own.
  int32_t first_key;
  int32_t end_key;
  // Those that start in [first_plain_key, end_plain_key) hide nothing and change no score.
  int32_t first_plain_key;
  int32_t end_plain_key;
  // What a score of 1 stands for once the options are applied.
  float unit;
  // Whether anything is added to the scores. They are then in their true units.
  bool biased;

  // Fills in the rest once `sequence` is set.
  template <int kKeys>
  __device__ void Plan(const AttentionTile& tile, const TileShape& shape) {
    const int32_t queries = min(shape.queries, sequence.q_len - tile.first_query);
    const int32_t last_query = tile.first_query + queries - 1;
    first_query = tile.first_query;
    first_head = tile.first_head;
    heads = shape.heads;
    inverse_heads = CeilDiv(1 << 16, shape.heads);
    rows = queries * shape.heads;

    // A scale that is not positive would upset the maximum, so it is applied like a bias.
    biased = sequence.mask.IsAdditive() || sequence.alibi_slopes != nullptr || sequence.scale <= 0;
    unit = biased ? 1 : UnbiasedUnit();

    const KeyRange top = sequence.Window(first_query);
    const KeyRange bottom = sequence.Window(last_query);
    first_key = top.begin / kKeys * kKeys;
    end_key = max(bottom.end, first_key + 1);
    const bool has_plain = !biased && sequence.softcap == 0 && sequence.mask.data == nullptr;
    first_plain_key = bottom.begin;
    end_plain_key = has_plain ? top.end - kKeys + 1 : 0;
  }

  // For a kernel that splits, after Plan. This may leave no key tile to walk.
  __device__ void KeepToSplit(int32_t tile_split) {
    const KeyRange keys = sequence.InSplit({first_key, end_key}, tile_split);
    split = tile_split;
    first_key = keys.begin;
    end_key = keys.end;
  }

  __device__ float UnbiasedUnit() const {
    return sequence.softcap != 0 ? sequence.softcap : sequence.scale;
  }

  // Rows past the sequence's end stand in for its last row, which keeps their reads in bounds.
  __device__ int32_t Query(int row) const { return first_query + QueriesBefore(row); }
  __device__ int32_t Head(int row) const {
    return first_head + min(row, rows - 1) - QueriesBefore(row) * heads;
  }
  __device__ int32_t QueriesBefore(int row) const {
    return min(row, rows - 1) * inverse_heads >> 16;
  }
  __device__ AttentionTile RowAsTile(int row) const { return {0, Query(row), Head(row), split}; }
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
